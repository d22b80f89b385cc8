package model

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
)

func TestDefaultIsKnownOnlyIfItIsAConstant(t *testing.T) {
	for sql, want := range map[string]any{
		"": nil, "NULL": nil, "NULL::character varying": nil, "1": "1", "((1))": "1", "'-1'::integer": "-1",
		"'a b'::character varying": "a b", "(N'a')": "a", `"a"`: "a", "''": "",
	} {
		got, ok := column{byDefault: sql}.constantDefault()
		assert.True(t, ok, sql)
		assert.Equal(t, want, got, sql)
	}
	for _, sql := range []string{"1 + 1", "((1)+(1))", "nextval('s'::regclass)", "'a' || 'b'", "'it''s'", `'a\n'`, "CURRENT_USER", "?"} {
		_, ok := column{byDefault: sql}.constantDefault()
		assert.False(t, ok, sql)
	}
}

func TestWriteIsKeyedOnlyIfItGivesTheKey(t *testing.T) {
	for condition, want := range map[string]bool{"id = ?": true, "`lines`.id IN (?)": true, "id=?": true, "id > ?": false, "id >= ?": false, "invoice_id = ?": false, "id = ? OR 1 = 1": false} {
		p, err := planOf(t, "invoice:{InvoiceID}", Delete, func(db *gorm.DB) *gorm.DB { return db.Where(condition, 1).Delete(&line{}) })
		require.NoError(t, err)
		assert.Equal(t, want, p.Keyed(), condition)
	}
}
