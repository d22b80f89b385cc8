package applock_test

import (
	"database/sql"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// readable lists the names that a pool with no locks of its own can read, with "?" after an inexact one.
func (w *world) readable() (names []string) {
	infos, err := applock.Inspect(w.rival)
	require.NoError(w, err)
	for _, info := range infos {
		if info.Resource != info.Key {
			names = append(names, info.Resource+map[bool]string{true: "?"}[info.Inexact])
		}
	}
	return names
}

func (w *world) programOf(db *gorm.DB) (name string) {
	require.NoError(w, db.Raw("SHOW application_name").Scan(&name).Error)
	return name
}

func TestAnnounceShowsATransactionsNames(t *testing.T) {
	each(t, func(w *world) {
		sqlDB(w, w.db).SetMaxOpenConns(1)
		require.NoError(w, w.db.Exec("SET application_name = 'billing'").Error)
		const odd = `é '\}~%`
		long := strings.Repeat("x", 70)
		for _, level := range []sql.IsolationLevel{sql.LevelDefault, sql.LevelRepeatableRead} {
			check := func(want ...string) func(*gorm.DB) error {
				return func(*gorm.DB) error {
					assert.Equal(w, want, w.readable())
					return nil
				}
			}
			opts := []applock.Option{applock.Announce(), applock.Isolation(level)}
			require.NoError(w, applock.WithAppLock(w.db, "private", check(), applock.Isolation(level)))
			require.NoError(w, applock.WithAppLocks(w.db, []string{"a", odd}, check("a", odd), opts...))
			require.NoError(w, applock.WithAppLock(w.db, long, check(long[:51]+"?"), opts...))
			require.NoError(w, applock.WithAppLock(w.db, "a", check("a?"), append(opts, applock.Principal("dbo"))...))
			require.NoError(w, applock.WithAppLock(w.db, "a", check("a"), append(opts, applock.Slots(2))...))
			assert.Equal(w, "billing", w.programOf(w.db))
		}
		assert.ErrorIs(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"b"}))
			assert.Equal(w, []string{"a", "b"}, w.readable())
			assert.Equal(w, "billing", w.listed("a", true).Program)
			return errBoom
		}, applock.Announce()), errBoom)
		assert.Equal(w, "billing", w.programOf(w.db))
	}, testdb.Postgres)
}

func TestAnnounceShowsTheFreeLocksThatWereTaken(t *testing.T) {
	each(t, func(w *world) {
		names := numbered(40)
		require.NoError(w, applock.Acquire(w.begin(w.pool()), names[:38]))
		ran, err := applock.WithFreeLocks(w.db, names, 2, func(*gorm.DB, []string) error {
			assert.Equal(w, names[38:], w.readable())
			return nil
		}, applock.Announce())
		assert.True(w, ran, err)
	}, testdb.Postgres)
}

func TestAnnounceFollowsTheSessionLocksOfAConnection(t *testing.T) {
	each(t, func(w *world) {
		lock := func(name string, opts ...applock.Option) *applock.Handle {
			held, err := applock.LockSession(w.db, name, opts...)
			require.NoError(w, err)
			w.Cleanup(func() { _ = held.Release() })
			return held
		}
		leader, private := lock("leader", applock.Announce()), lock("private")
		for _, name := range numbered(20) {
			held := lock(name, applock.Announce())
			assert.Equal(w, []string{"leader", name}, w.readable())
			require.NoError(w, held.Release())
		}
		require.NoError(w, leader.Release())
		var showing int
		require.NoError(w, w.rival.Raw("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name <> ''").Scan(&showing).Error)
		assert.Zero(w, showing)
		require.NoError(w, private.Release())
	}, testdb.Postgres)
}

func TestAnnouncingWaiterNamesTheHolderToo(t *testing.T) {
	each(t, func(w *world) {
		w.listAllLocks()
		const name = "é */ ?"
		release := w.hold(w.pool(), name)
		done := start(func() error { return applock.WithAppLock(w.db, name, nothing, applock.Announce()) })
		w.awaitServerWaiters(1)
		assert.Equal(w, []string{name, name}, w.readable())
		release()
		require.NoError(w, <-done)
	}, testdb.Postgres, testdb.MySQL)
}

func TestAnnounceCostsNoRoundTrip(t *testing.T) {
	each(t, func(w *world) {
		w, proxy := w.proxied()
		trips := func(opts ...applock.Option) (n int) {
			for range 3 { // the first prepare statements and learn the database
				before := proxy.RoundTrips()
				require.NoError(w, applock.WithAppLock(w.db, "a", nothing, opts...))
				n = int(proxy.RoundTrips() - before)
			}
			return n
		}
		assert.LessOrEqual(w, trips(applock.Announce()), trips())
	}, servers...)
}
