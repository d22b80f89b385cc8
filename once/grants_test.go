package once_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
	"github.com/gorm-applock/applock/once"
)

// Each user has exactly what docs/once.md lists.
func TestDocumentedGrants(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		locktest.Skip(t, d, "needs grants of its own")
		admin := prepare(t, d)
		db := open(t, d.AsUser(t, "SELECT, INSERT, UPDATE ON applock_once", "INSERT ON effects"))
		require.NoError(t, once.Migrate(db))
		requireRuns(t, db, finalize, "first")
		requireReplays(t, db, finalize, "first")
		_, found, err := once.Peek[string](db, once.DefaultTable, finalize)
		require.NoError(t, err)
		require.True(t, found)
		backdate(t, admin)
		require.ErrorContains(t, db.Exec("DELETE FROM applock_once").Error, "denied")

		db = open(t, d.AsUser(t, "SELECT, INSERT, UPDATE, DELETE ON applock_once"), &gorm.Config{DisableNestedTransaction: true})
		deleted, err := once.Purge(db, time.Hour)
		require.NoError(t, err)
		require.EqualValues(t, 1, deleted)
		require.NoError(t, db.Transaction(func(tx *gorm.DB) error {
			_, _, err := once.Do(tx, finalize, func(*gorm.DB) (int, error) { return 0, errDeclined })
			require.ErrorIs(t, err, errDeclined)
			return nil
		}))
		require.Zero(t, rows(t, admin, once.DefaultTable))
	}, servers...)
}

func TestDocumentedGrantsToCreateTheTable(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		if d.Babelfish {
			t.Skip("Babelfish cannot grant CREATE TABLE")
		}
		db := open(t, d.AsUser(t, map[testdb.Engine][]string{
			testdb.Postgres:  {"CREATE ON SCHEMA public"},
			testdb.MySQL:     {"CREATE, SELECT, INSERT, UPDATE ON *"},
			testdb.SQLServer: {"CREATE TABLE", "ALTER, SELECT, INSERT, UPDATE ON SCHEMA::dbo"},
		}[d.Engine]...))
		require.NoError(t, once.Migrate(db))
		require.NoError(t, doNothing(db, "first"))
	}, servers...)
}
