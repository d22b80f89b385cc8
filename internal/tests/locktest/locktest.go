// Package locktest lets APPLOCK_TEST_LOCK_TABLE=1 run a suite with LockTable.
package locktest

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// Wanted reports whether d's locks are to be in a table.
func Wanted(d *testdb.Database) bool {
	return os.Getenv("APPLOCK_TEST_LOCK_TABLE") == "1" && d.Engine != testdb.SQLServer
}

// Use registers the plugin on db, a pool of d, with a lock table if that is wanted.
func Use(tb testing.TB, d *testdb.Database, db *gorm.DB, opts ...applock.Option) {
	tb.Helper()
	if !Wanted(d) {
		require.NoError(tb, db.Use(applock.New(opts...)))
		return
	}
	require.NoError(tb, db.Use(applock.New(append([]applock.Option{applock.LockTable("")}, opts...)...)))
	require.NoError(tb, applock.MigrateLocks(db))
}

// Skip skips a test that is about the server's own locks, if a table is wanted.
func Skip(tb testing.TB, d *testdb.Database, reason string) {
	if Wanted(d) {
		tb.Skip("the lock table " + reason)
	}
}
