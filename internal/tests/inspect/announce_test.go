package inspect_test

import (
	"database/sql"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// readable lists the names that a pool with no locks of its own can read, with "?" after an inexact one.
func readable(w *world.World) (names []string) {
	infos, err := applock.Inspect(w.Rival)
	require.NoError(w, err)
	for _, info := range infos {
		if info.Resource != info.Key {
			names = append(names, info.Resource+map[bool]string{true: "?"}[info.Inexact])
		}
	}
	return names
}

func programOf(w *world.World, db *gorm.DB) (name string) {
	require.NoError(w, db.Raw("SHOW application_name").Scan(&name).Error)
	return name
}

func TestAnnounceShowsATransactionsNames(t *testing.T) {
	world.Each(t, func(w *world.World) {
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		require.NoError(w, w.DB.Exec("SET application_name = 'billing'").Error)
		const odd = `é '\}~%`
		long := strings.Repeat("x", 70)
		for _, level := range []sql.IsolationLevel{sql.LevelDefault, sql.LevelRepeatableRead} {
			check := func(want ...string) func(*gorm.DB) error {
				return func(*gorm.DB) error {
					assert.Equal(w, want, readable(w))
					return nil
				}
			}
			opts := []applock.Option{applock.Announce(), applock.Isolation(level)}
			require.NoError(w, applock.WithAppLock(w.DB, "private", check(), applock.Isolation(level)))
			require.NoError(w, applock.WithAppLocks(w.DB, []string{"a", odd}, check("a", odd), opts...))
			require.NoError(w, applock.WithAppLock(w.DB, long, check(long[:51]+"?"), opts...))
			require.NoError(w, applock.WithAppLock(w.DB, "a", check("a?"), append(opts, applock.Principal("dbo"))...))
			require.NoError(w, applock.WithAppLock(w.DB, "a", check("a"), append(opts, applock.Slots(2))...))
			assert.Equal(w, "billing", programOf(w, w.DB))
		}
		assert.ErrorIs(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"b"}))
			assert.Equal(w, []string{"a", "b"}, readable(w))
			assert.Equal(w, "billing", listed(w, "a", true).Program)
			return world.ErrBoom
		}, applock.Announce()), world.ErrBoom)
		assert.Equal(w, "billing", programOf(w, w.DB))
	}, testdb.Postgres)
}

func TestAnnounceShowsTheFreeLocksThatWereTaken(t *testing.T) {
	world.Each(t, func(w *world.World) {
		names := world.Numbered(40)
		require.NoError(w, applock.Acquire(w.Begin(w.Pool()), names[:38]))
		ran, err := applock.WithFreeLocks(w.DB, names, 2, func(*gorm.DB, []string) error {
			assert.Equal(w, names[38:], readable(w))
			return nil
		}, applock.Announce())
		assert.True(w, ran, err)
	}, testdb.Postgres)
}

func TestAnnounceFollowsTheSessionLocksOfAConnection(t *testing.T) {
	world.Each(t, func(w *world.World) {
		lock := func(name string, opts ...applock.Option) *applock.Handle {
			held, err := applock.LockSession(w.DB, name, opts...)
			require.NoError(w, err)
			w.Cleanup(func() { _ = held.Release() })
			return held
		}
		leader, private := lock("leader", applock.Announce()), lock("private")
		for _, name := range world.Numbered(20) {
			held := lock(name, applock.Announce())
			assert.Equal(w, []string{"leader", name}, readable(w))
			require.NoError(w, held.Release())
		}
		require.NoError(w, leader.Release())
		var showing int
		require.NoError(w, w.Rival.Raw("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name <> ''").Scan(&showing).Error)
		assert.Zero(w, showing)
		require.NoError(w, private.Release())
	}, testdb.Postgres)
}

func TestAnnouncingWaiterNamesTheHolderToo(t *testing.T) {
	world.Each(t, func(w *world.World) {
		listAllLocks(w)
		const name = "é */ ?"
		release := w.Hold(w.Pool(), name)
		done := world.Start(func() error { return applock.WithAppLock(w.DB, name, world.Nothing, applock.Announce()) })
		w.AwaitServerWaiters(1)
		assert.Equal(w, []string{name, name}, readable(w))
		release()
		require.NoError(w, <-done)
	}, testdb.Postgres, testdb.MySQL)
}

func TestAnnounceCostsNoRoundTrip(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		trips := func(opts ...applock.Option) (n int) {
			for range 3 { // the first prepare statements and learn the database
				before := proxy.RoundTrips()
				require.NoError(w, applock.WithAppLock(w.DB, "a", world.Nothing, opts...))
				n = int(proxy.RoundTrips() - before)
			}
			return n
		}
		assert.LessOrEqual(w, trips(applock.Announce()), trips())
	}, world.Servers...)
}
