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

// createTables runs the SQL that ddl prints, as a migration tool would.
func (o operator) createTables(args ...string) {
	r := withoutDatabase(o.T).applock(append([]string{"ddl", string(o.Engine)}, args...)...)
	require.Zero(o, r.code, r.stderr)
	db := o.Open(o)
	for statement := range strings.SplitSeq(strings.TrimSuffix(r.stdout, ";\n"), ";") {
		require.NoError(o, db.Exec(statement).Error)
	}
}

func TestDDLCreatesTablesThatWork(t *testing.T) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		o := operator{t, d}
		o.createTables()
		o.createTables("outbox", "-table", "events")
		db := o.pool()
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
