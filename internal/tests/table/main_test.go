// Package table_test tests what is particular to LockTable. APPLOCK_TEST_LOCK_TABLE=1 runs the other suites with it.
package table_test

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestMain(m *testing.M) {
	if kind := os.Getenv(kindVariable); kind != "" {
		os.Exit(holdInProcess(kind))
	}
	world.Main(m)
}

var servers = []testdb.Engine{testdb.Postgres, testdb.MySQL}

// beat is long enough for a loaded machine to renew a lease in four of them.
const beat = 400 * time.Millisecond

var quick = applock.Heartbeat(beat)

func token(t *testing.T, h *applock.Handle) int64 {
	t.Helper()
	n, ok := applock.Token(h.Context())
	require.True(t, ok)
	return n
}

func fenced(ctx context.Context, db *gorm.DB, fn func(*gorm.DB) error) error {
	return db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
		if err := applock.Fence(tx); err != nil {
			return err
		}
		return fn(tx)
	})
}

// leased reports whether a try for a session lock finds the name busy.
func leased(w *world.World, db *gorm.DB, name string) bool {
	w.Helper()
	h, ok, err := applock.TryLockSession(db, name)
	require.NoError(w, err)
	if ok {
		require.NoError(w, h.Release())
	}
	return !ok
}

// expire ends every lease in the database, as a jump of its clock would, and tells no holder.
func expire(w *world.World, db *gorm.DB) {
	require.NoError(w, db.Exec("UPDATE applock_locks SET expires_at = 1 WHERE id > 'l' AND id < 'm'").Error)
}

// awaitRenewals returns once the one lease has been renewed n more times, as db shows.
func awaitRenewals(w *world.World, db *gorm.DB, h *applock.Handle, n int) {
	w.Helper()
	for range n {
		before := lastExpiry(db)
		w.Await("a renewal", func() bool { return h.Context().Err() != nil || lastExpiry(db) > before })
		require.NoError(w, context.Cause(h.Context()))
	}
}

func lastExpiry(db *gorm.DB) (at int64) {
	db.Raw("SELECT MAX(expires_at) FROM applock_locks").Scan(&at)
	return at
}

func rowCount(w *world.World) (n int64) {
	require.NoError(w, w.Rival.Table("applock_locks").Count(&n).Error)
	return n
}
