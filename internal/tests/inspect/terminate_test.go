package inspect_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// listed is listedAtOnce for an entry that Terminate can check.
func listed(w *world.World, name string, granted bool) applock.LockInfo {
	w.Helper()
	if w.IsMySQLItself() {
		listedAtOnce(w, name, granted)
		time.Sleep(time.Second) // MySQL tells times in whole seconds
	}
	return listedAtOnce(w, name, granted)
}

// listedAtOnce returns the server's entry for a holder or a waiter of name, once there is one.
func listedAtOnce(w *world.World, name string, granted bool) (found applock.LockInfo) {
	w.Helper()
	w.SkipOnBabelfish("has no sys.dm_tran_locks")
	w.Await("an entry for "+name, func() bool {
		infos, err := applock.Inspect(w.Rival, name)
		assert.NoError(w, err)
		i := slices.IndexFunc(infos, func(info applock.LockInfo) bool { return !info.Local && info.Granted == granted })
		if i >= 0 {
			found = infos[i]
		}
		return i >= 0
	})
	return found
}

// listedAtWork returns the entry for tx, once that has been writing for a second.
func listedAtWork(w *world.World, tx *gorm.DB, name string) (holder applock.LockInfo) {
	for holder.Age < time.Second {
		time.Sleep(300 * time.Millisecond) // InnoDB does not refresh its list while that is being polled
		require.NoError(w, world.Increment(tx))
		holder = listed(w, name, true)
	}
	return holder
}

func TestTerminateEndsAHolder(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		assert.Error(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			require.NoError(w, world.Increment(tx))
			holder := listed(w, "a", true)
			require.NoError(w, applock.Wrap(w.Rival).Terminate(holder))
			w.AwaitFree("a")
			assert.ErrorIs(w, applock.Terminate(w.Rival, holder), applock.ErrNotHeld)
			return nil
		}))
		assert.Zero(w, w.Total())
	}, world.Servers...)
}

// InnoDB renews its list of transactions only when nobody has read it for 0.1 s. So this test does
// not run beside the package's others, and on MariaDB it has a server of its own.
func TestTerminateEndsAHolderThatKeepsWorking(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		if d.MariaDB {
			d = testdb.NewPrivate(t, testdb.MySQL)
		}
		w := world.New(t, d)
		w.CreateCounter()
		assert.Error(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			holder := listedAtWork(w, tx, "a")
			require.NoError(w, world.Increment(tx))
			w.Await("a new list of transactions", func() bool { return applock.Terminate(w.Rival, holder) == nil })
			w.AwaitFree("a")
			return nil
		}))
	}, world.Servers...)
}

func TestTerminateEndsAWaiter(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no sys.dm_tran_locks")
		w.Hold(w.Rival, "a")
		done := world.Start(func() error { return applock.WithAppLock(w.DB, "a", w.MustNotRun) })
		require.NoError(w, applock.Terminate(w.Rival, listed(w, "a", false)))
		assert.Error(w, <-done)
		assert.True(w, w.Busy("a"))
	}, world.Servers...)
}

func TestTerminateEndsASessionLock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no sys.dm_tran_locks")
		assert.ErrorIs(w, applock.WithSessionLock(w.DB, "job", func(ctx context.Context) error {
			w.Await("heartbeats", func() bool { return listed(w, "job", true).Age >= 3*time.Second })
			holder := listed(w, "job", true)
			w.Await("more", func() bool { return listed(w, "job", true).Age >= holder.Age+3*time.Second })
			require.NoError(w, applock.Terminate(w.Rival, holder))
			<-ctx.Done()
			return nil
		}, applock.Heartbeat(2*time.Second)), applock.ErrLockLost)
	}, world.Servers...)
}

func TestTerminateEndsALongWaitForASessionLock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no sys.dm_tran_locks")
		w.Hold(w.Rival, "job")
		done := world.Start(func() error {
			return applock.WithSessionLock(w.DB, "job", func(context.Context) error { return world.ErrBoom })
		})
		waiter := listed(w, "job", false)
		assert.False(w, waiter.Inexact)
		w.Await("a long wait", func() bool { return listed(w, "job", false).Age >= time.Second })
		// On PostgreSQL the wait has gaps.
		w.Await("the end of the session", func() bool { return applock.Terminate(w.Rival, waiter) == nil })
		assert.ErrorContains(w, <-done, "lock request failed")
	}, world.Servers...)
}

func TestTerminateSparesASessionThatHasMovedOn(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		for _, next := range []string{"b", "a"} {
			var before applock.LockInfo
			require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
				require.NoError(w, world.Increment(tx))
				before = listedAtOnce(w, "a", true)
				return nil
			}))
			assert.ErrorIs(w, applock.Terminate(w.Rival, before), applock.ErrNotHeld)
			require.NoError(w, applock.WithAppLock(w.DB, next, func(tx *gorm.DB) error {
				require.Equal(w, before.SessionID, w.SessionID(w, tx.Statement.ConnPool))
				require.NoError(w, world.Increment(tx))
				assert.ErrorIs(w, applock.Terminate(w.Rival, before), applock.ErrNotHeld)
				return world.Increment(tx)
			}))
		}
		assert.Equal(w, 6, w.Total())
	}, world.Servers...)
}

// InnoDB shows the same old list of transactions for as long as somebody keeps reading it.
func TestTerminateSparesASessionThatHasMovedOnWhileLocksAreWatched(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		var before applock.LockInfo
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			before = listedAtWork(w, tx, "a")
			ctx, stop := context.WithCancel(context.Background())
			watched := world.Start(func() error {
				for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
					_, _ = applock.Inspect(w.Rival, "a")
				}
				return nil
			})
			w.Cleanup(func() { stop(); <-watched })
			return nil
		}))
		assert.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			assert.ErrorIs(w, applock.Terminate(w.Rival, before), applock.ErrNotHeld)
			return world.Increment(tx)
		}))
	}, testdb.MySQL)
}

func TestTerminateSparesTheNextSessionLockOfAPooledConnection(t *testing.T) {
	world.Each(t, func(w *world.World) {
		var before applock.LockInfo
		require.NoError(w, applock.WithSessionLock(w.DB, "job", func(context.Context) error {
			before = listedAtOnce(w, "job", true)
			return nil
		}))
		assert.NoError(w, applock.WithSessionLock(w.DB, "job", func(context.Context) error {
			w.Await("a heartbeat", func() bool { return listed(w, "job", true).Age >= 3*time.Second })
			assert.Equal(w, before.SessionID, listed(w, "job", true).SessionID)
			assert.ErrorIs(w, applock.Terminate(w.Rival, before), applock.ErrNotHeld)
			return nil
		}, applock.Heartbeat(2*time.Second)))
	}, world.Servers...)
}

func TestTerminateTellsTheHoldsOfAnotherProgramApart(t *testing.T) {
	world.Each(t, func(w *world.World) {
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		lock := func() applock.LockInfo {
			require.NoError(w, w.DB.Exec("SELECT pg_advisory_unlock_all(); SELECT pg_advisory_lock(5)").Error)
			infos, err := applock.Inspect(w.Rival)
			require.NoError(w, err)
			require.Len(w, infos, 1)
			return infos[0]
		}
		first, second := lock(), lock()
		assert.Positive(w, second.Age)
		assert.ErrorIs(w, applock.Terminate(w.Rival, first), applock.ErrNotHeld)
		assert.NoError(w, applock.Terminate(w.Rival, second))
	}, testdb.Postgres)
}

func TestTerminateSparesAWaiterThatWasGranted(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no sys.dm_tran_locks")
		release := w.Hold(w.Rival, "a")
		waiter := make(chan applock.LockInfo)
		done := world.Start(func() error {
			return applock.WithAppLock(w.DB, "a", func(*gorm.DB) error {
				assert.ErrorIs(w, applock.Terminate(w.Rival, <-waiter), applock.ErrNotHeld)
				return nil
			})
		})
		listed := listed(w, "a", false)
		release()
		waiter <- listed
		assert.NoError(w, <-done)
	}, world.Servers...)
}

func TestTerminateRefusesWhatItCannotCheck(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Hold(w.DB, "a")
		local := world.LocalInfo(w.DB, "a")[0]
		if w.Engine == testdb.SQLite {
			assert.ErrorIs(w, applock.Terminate(w.Rival, local), applock.ErrUnsupported)
			return
		}
		holder := listed(w, "a", true)
		assert.ErrorIs(w, applock.Terminate(w.Rival, local), applock.ErrInvalid)
		assert.ErrorIs(w, applock.Terminate(w.Rival, applock.LockInfo{Resource: "a", SessionID: holder.SessionID}), applock.ErrInvalid)
		assert.ErrorIs(w, applock.Terminate(w.Begin(w.Rival), holder), applock.ErrInvalid)
		holder.Key = "'); --"
		assert.ErrorIs(w, applock.Terminate(w.Rival, holder), applock.ErrNotHeld)
		assert.True(w, w.Busy("a"))
	})
}

func TestTerminateNamesTheMissingGrant(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Hold(w.Rival, "a")
		holder := listed(w, "a", true)
		user := switchToPlainUser(w)
		grant := "pg_signal_backend"
		if w.Engine == testdb.MySQL {
			assert.ErrorContains(w, applock.Terminate(w.Pool(), holder), "GRANT PROCESS")
			require.NoError(w, administer(w, "GRANT PROCESS ON *.* TO %s@'%%', %[1]s@localhost", user))
			grant = "CONNECTION_ADMIN"
		}
		assert.ErrorContains(w, applock.Terminate(w.Pool(), holder), grant)
	}, testdb.Postgres, testdb.MySQL)
}

func TestSQLServerTerminateReadsTheAnswer(t *testing.T) {
	w, _ := world.Scripted(t, map[string]tdspeer.Reply{
		"KILL 51;": {Out: map[string]any{"ended": 1}},
		"KILL 52;": {},
		"KILL 53;": {Errors: []int32{6106}, Out: map[string]any{"ended": 1}},
		"KILL 54;": {Errors: []int32{6102}, Out: map[string]any{"ended": 1}},
	})
	terminate := func(id int64) error {
		return applock.Terminate(w.DB, applock.LockInfo{SessionID: id, Key: "0:[a]:(1f)", Token: "7/"})
	}
	assert.NoError(t, terminate(51))
	assert.ErrorIs(t, terminate(52), applock.ErrNotHeld)
	assert.ErrorIs(t, terminate(53), applock.ErrNotHeld)
	assert.ErrorContains(t, terminate(54), "ALTER ANY CONNECTION")
	assert.ErrorIs(t, terminate(-2), applock.ErrUnsupported)
}
