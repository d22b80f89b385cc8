package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
)

func TestDDLCreatesTablesThatWork(t *testing.T) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := operator{t, d}.pool()
		for _, args := range [][]string{{}, {"outbox", "-table", "events"}} {
			r := withoutDatabase(t).applock(append([]string{"ddl", string(d.Engine)}, args...)...)
			require.Zero(t, r.code, r.stderr)
			for statement := range strings.SplitSeq(strings.TrimSuffix(r.stdout, ";\n"), ";") {
				require.NoError(t, db.Exec(statement).Error)
			}
		}
		_, _, err := once.Do(db, once.Op{Resource: "invoice:1", ID: "pay"}, func(tx *gorm.DB) (int, error) {
			require.NoError(t, outbox.Add(tx, outbox.Message{Topic: "paid"}))
			return 1, outbox.Table("events").Add(tx, outbox.Message{Topic: "paid"})
		})
		assert.NoError(t, err)
	})
}

func TestDDLForGooseInItsSpelling(t *testing.T) {
	want, err := outbox.DefaultTable.UpgradeScript("sqlite", "headers")
	require.NoError(t, err)
	o := operator{t, &testdb.Database{DSN: "not a DSN"}}
	assert.Equal(t, result{stdout: "-- +goose Up\n\n" + want}, o.applock("ddl", "-goose", "-upgrade", "headers", "SQLite3", "outbox"))
}
