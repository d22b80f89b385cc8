package applock_test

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
)

// listed is listedAtOnce for an entry that Terminate can check.
func (w *world) listed(name string, granted bool) applock.LockInfo {
	w.Helper()
	if w.Engine == testdb.MySQL && !w.MariaDB {
		w.listedAtOnce(name, granted)
		time.Sleep(time.Second) // MySQL tells times in whole seconds
	}
	return w.listedAtOnce(name, granted)
}

// listedAtOnce returns the server's entry for a holder or a waiter of name, once there is one.
func (w *world) listedAtOnce(name string, granted bool) (found applock.LockInfo) {
	w.Helper()
	w.skipOnBabelfish("has no sys.dm_tran_locks")
	w.await("an entry for "+name, func() bool {
		infos, err := applock.Inspect(w.rival, name)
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
func (w *world) listedAtWork(tx *gorm.DB, name string) (holder applock.LockInfo) {
	for holder.Age < time.Second {
		time.Sleep(300 * time.Millisecond) // InnoDB does not refresh its list while that is being polled
		require.NoError(w, increment(tx))
		holder = w.listed(name, true)
	}
	return holder
}

func TestTerminateEndsAHolder(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		assert.Error(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			require.NoError(w, increment(tx))
			holder := w.listed("a", true)
			require.NoError(w, applock.Wrap(w.rival).Terminate(holder))
			w.awaitFree("a")
			assert.ErrorIs(w, applock.Terminate(w.rival, holder), applock.ErrNotHeld)
			return nil
		}))
		assert.Zero(w, w.total())
	}, servers...)
}

func TestTerminateEndsAHolderThatKeepsWorking(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		assert.Error(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			holder := w.listedAtWork(tx, "a")
			require.NoError(w, increment(tx))
			w.await("a pause in other tests' reads of InnoDB's list", func() bool { return applock.Terminate(w.rival, holder) == nil })
			w.awaitFree("a")
			return nil
		}))
	}, servers...)
}

func TestTerminateEndsAWaiter(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no sys.dm_tran_locks")
		w.hold(w.rival, "a")
		done := start(func() error { return applock.WithAppLock(w.db, "a", w.mustNotRun) })
		require.NoError(w, applock.Terminate(w.rival, w.listed("a", false)))
		assert.Error(w, <-done)
		assert.True(w, w.busy("a"))
	}, servers...)
}

func TestTerminateEndsASessionLock(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no sys.dm_tran_locks")
		assert.ErrorIs(w, applock.WithSessionLock(w.db, "job", func(ctx context.Context) error {
			w.await("heartbeats", func() bool { return w.listed("job", true).Age >= 3*time.Second })
			holder := w.listed("job", true)
			w.await("more", func() bool { return w.listed("job", true).Age >= holder.Age+3*time.Second })
			require.NoError(w, applock.Terminate(w.rival, holder))
			<-ctx.Done()
			return nil
		}, applock.Heartbeat(2*time.Second)), applock.ErrLockLost)
	}, servers...)
}

func TestTerminateEndsALongWaitForASessionLock(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no sys.dm_tran_locks")
		w.hold(w.rival, "job")
		done := start(func() error {
			return applock.WithSessionLock(w.db, "job", func(context.Context) error { return errBoom })
		})
		waiter := w.listed("job", false)
		assert.False(w, waiter.Inexact)
		w.await("a long wait", func() bool { return w.listed("job", false).Age >= time.Second })
		// On PostgreSQL the wait has gaps.
		w.await("the end of the session", func() bool { return applock.Terminate(w.rival, waiter) == nil })
		assert.ErrorContains(w, <-done, "lock request failed")
	}, servers...)
}

func TestTerminateSparesASessionThatHasMovedOn(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		sqlDB(w, w.db).SetMaxOpenConns(1)
		for _, next := range []string{"b", "a"} {
			var before applock.LockInfo
			require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
				require.NoError(w, increment(tx))
				before = w.listedAtOnce("a", true)
				return nil
			}))
			assert.ErrorIs(w, applock.Terminate(w.rival, before), applock.ErrNotHeld)
			require.NoError(w, applock.WithAppLock(w.db, next, func(tx *gorm.DB) error {
				require.Equal(w, before.SessionID, w.SessionID(w, tx.Statement.ConnPool))
				require.NoError(w, increment(tx))
				assert.ErrorIs(w, applock.Terminate(w.rival, before), applock.ErrNotHeld)
				return increment(tx)
			}))
		}
		assert.Equal(w, 6, w.total())
	}, servers...)
}

// InnoDB shows the same old list of transactions for as long as somebody keeps reading it.
func TestTerminateSparesASessionThatHasMovedOnWhileLocksAreWatched(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		sqlDB(w, w.db).SetMaxOpenConns(1)
		var before applock.LockInfo
		require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			before = w.listedAtWork(tx, "a")
			ctx, stop := context.WithCancel(context.Background())
			watched := start(func() error {
				for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
					_, _ = applock.Inspect(w.rival, "a")
				}
				return nil
			})
			w.Cleanup(func() { stop(); <-watched })
			return nil
		}))
		assert.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			assert.ErrorIs(w, applock.Terminate(w.rival, before), applock.ErrNotHeld)
			return increment(tx)
		}))
	}, testdb.MySQL)
}

func TestTerminateSparesTheNextSessionLockOfAPooledConnection(t *testing.T) {
	each(t, func(w *world) {
		var before applock.LockInfo
		require.NoError(w, applock.WithSessionLock(w.db, "job", func(context.Context) error {
			before = w.listedAtOnce("job", true)
			return nil
		}))
		assert.NoError(w, applock.WithSessionLock(w.db, "job", func(context.Context) error {
			w.await("a heartbeat", func() bool { return w.listed("job", true).Age >= 3*time.Second })
			assert.Equal(w, before.SessionID, w.listed("job", true).SessionID)
			assert.ErrorIs(w, applock.Terminate(w.rival, before), applock.ErrNotHeld)
			return nil
		}, applock.Heartbeat(2*time.Second)))
	}, servers...)
}

func TestTerminateTellsTheHoldsOfAnotherProgramApart(t *testing.T) {
	each(t, func(w *world) {
		sqlDB(w, w.db).SetMaxOpenConns(1)
		lock := func() applock.LockInfo {
			require.NoError(w, w.db.Exec("SELECT pg_advisory_unlock_all(); SELECT pg_advisory_lock(5)").Error)
			infos, err := applock.Inspect(w.rival)
			require.NoError(w, err)
			require.Len(w, infos, 1)
			return infos[0]
		}
		first, second := lock(), lock()
		assert.Positive(w, second.Age)
		assert.ErrorIs(w, applock.Terminate(w.rival, first), applock.ErrNotHeld)
		assert.NoError(w, applock.Terminate(w.rival, second))
	}, testdb.Postgres)
}

func TestTerminateSparesAWaiterThatWasGranted(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no sys.dm_tran_locks")
		release := w.hold(w.rival, "a")
		waiter := make(chan applock.LockInfo)
		done := start(func() error {
			return applock.WithAppLock(w.db, "a", func(*gorm.DB) error {
				assert.ErrorIs(w, applock.Terminate(w.rival, <-waiter), applock.ErrNotHeld)
				return nil
			})
		})
		listed := w.listed("a", false)
		release()
		waiter <- listed
		assert.NoError(w, <-done)
	}, servers...)
}

func TestTerminateRefusesWhatItCannotCheck(t *testing.T) {
	each(t, func(w *world) {
		w.hold(w.db, "a")
		local := localInfo(w.db, "a")[0]
		if w.Engine == testdb.SQLite {
			assert.ErrorIs(w, applock.Terminate(w.rival, local), applock.ErrUnsupported)
			return
		}
		holder := w.listed("a", true)
		assert.ErrorIs(w, applock.Terminate(w.rival, local), applock.ErrInvalid)
		assert.ErrorIs(w, applock.Terminate(w.rival, applock.LockInfo{Resource: "a", SessionID: holder.SessionID}), applock.ErrInvalid)
		assert.ErrorIs(w, applock.Terminate(w.begin(w.rival), holder), applock.ErrInvalid)
		holder.Key = "'); --"
		assert.ErrorIs(w, applock.Terminate(w.rival, holder), applock.ErrNotHeld)
		assert.True(w, w.busy("a"))
	})
}

func TestTerminateNamesTheMissingGrant(t *testing.T) {
	each(t, func(w *world) {
		w.hold(w.rival, "a")
		holder := w.listed("a", true)
		user := w.switchToPlainUser()
		grant := "pg_signal_backend"
		if w.Engine == testdb.MySQL {
			assert.ErrorContains(w, applock.Terminate(w.pool(), holder), "GRANT PROCESS")
			require.NoError(w, administer(w, "GRANT PROCESS ON *.* TO %s@'%%', %[1]s@localhost", user))
			grant = "CONNECTION_ADMIN"
		}
		assert.ErrorContains(w, applock.Terminate(w.pool(), holder), grant)
	}, testdb.Postgres, testdb.MySQL)
}

func TestSQLServerTerminateReadsTheAnswer(t *testing.T) {
	w, _ := scripted(t, map[string]tdspeer.Reply{
		"KILL 51;": {Out: map[string]any{"ended": 1}},
		"KILL 52;": {},
		"KILL 53;": {Errors: []int32{6106}, Out: map[string]any{"ended": 1}},
		"KILL 54;": {Errors: []int32{6102}, Out: map[string]any{"ended": 1}},
	})
	terminate := func(id int64) error {
		return applock.Terminate(w.db, applock.LockInfo{SessionID: id, Key: "0:[a]:(1f)", Token: "7/"})
	}
	assert.NoError(t, terminate(51))
	assert.ErrorIs(t, terminate(52), applock.ErrNotHeld)
	assert.ErrorIs(t, terminate(53), applock.ErrNotHeld)
	assert.ErrorContains(t, terminate(54), "ALTER ANY CONNECTION")
	assert.ErrorIs(t, terminate(-2), applock.ErrUnsupported)
}
