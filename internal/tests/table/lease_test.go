package table_test

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestLeasesAndTransactionsExcludeEachOther(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		h := w.LockSession(w.DB, "job")
		assert.Zero(w, world.SQLDB(w, w.DB).Stats().InUse)
		assert.True(w, w.Busy("job") && leased(w, w.Rival, "job") && leased(w, w.DB, "job"))
		assert.False(w, w.Busy("other") || leased(w, w.Rival, "other") || leased(w, w.DB, "other"))
		assert.NoError(w, applock.WithAppLock(w.DB, "other", world.Nothing, world.NoWait), "a lease is not in the way of its own pool")
		assert.ErrorIs(w, applock.WithAppLocks(w.Rival, []string{"a", "job", "z"}, w.MustNotRun, applock.Timeout(world.Brief)), applock.ErrTimeout)
		assert.ErrorIs(w, applock.WithAppLock(w.DB.WithContext(h.Context()), "job", w.MustNotRun), applock.ErrDeadlock)

		var ran atomic.Int64
		wait := func(db *gorm.DB) <-chan error {
			return world.Start(func() error {
				return applock.WithAppLock(db, "job", func(*gorm.DB) error { ran.Add(1); return nil })
			})
		}
		own, rival := wait(w.DB), wait(w.Rival)
		w.AwaitWaiters(w.DB, "job", 1)
		w.AwaitWaiters(w.Rival, "job", 1)
		assert.NoError(w, applock.WithAppLock(w.DB, "other", world.Nothing), "nor is a waiter for it")
		assert.Zero(w, ran.Load())
		require.NoError(w, h.Release())
		require.NoError(w, <-own)
		require.NoError(w, <-rival)

		release := w.Hold(w.Rival, "job")
		assert.True(w, leased(w, w.DB, "job"))
		waiter := world.Start(func() error { return applock.WithSessionLock(w.DB, "job", world.Idle) })
		w.AwaitWaiters(w.DB, "job", 1)
		release()
		assert.NoError(w, <-waiter)
	})
}

func TestNoUpdateIsLostBetweenKindsAndPurges(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.CreateCounter()
		const rounds = 8
		var working atomic.Int64
		working.Store(4)
		world.InParallel(5, func(worker int) {
			db := []*gorm.DB{w.DB, w.Rival}[worker%2]
			for worker == 4 && working.Load() > 0 {
				_, err := applock.PurgeLocks(db, 0)
				assert.NoError(w, err)
				time.Sleep(5 * time.Millisecond)
			}
			for i := 0; worker < 4 && i < rounds; i++ {
				if (i+worker)%2 == 0 {
					assert.NoError(w, applock.WithAppLocks(db, []string{"a", "counter"}, world.Increment, world.RepeatableRead))
				} else {
					assert.NoError(w, applock.WithSessionLock(db, "counter", func(context.Context) error { return world.Increment(db) }))
				}
			}
			if worker < 4 {
				working.Add(-1)
			}
		})
		assert.Equal(w, 4*rounds, w.Total())
	})
}

func TestChoicesPassOverLeasedNames(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		slots := applock.Slots(2)
		heartbeat := quick
		if w.Engine == testdb.SQLite { // where the requests below keep the write lock from a renewal
			heartbeat = slow
		}
		first := w.LockSession(w.Pool(), "a", slots, heartbeat)
		ran, err := applock.WithFreeLocks(w.DB, []string{"c", "a", "b", "d"}, 2, func(_ *gorm.DB, taken []string) error {
			assert.Equal(w, []string{"c", "b"}, taken)
			if w.Engine != testdb.SQLite {
				awaitRenewals(w, w.Rival, first, 1)
			}
			return nil
		})
		assert.True(w, ran && err == nil, err)
		assert.False(w, w.Busy("a", slots))
		w.LockSession(w.DB, "a", slots)
		assert.True(w, w.Busy("a", slots))
		waiter := world.Start(func() error { return applock.WithAppLock(w.Rival, "a", world.Nothing, slots) })
		require.NoError(w, first.Release())
		assert.NoError(w, <-waiter)
	})
}

func TestOpenTransactionNeitherHoldsUpNorClearsALease(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.CreateCounter()
		h := w.LockSession(w.DB, "job", quick)
		tx := w.Begin(w.Rival)
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a", "job"}, applock.Timeout(world.Brief)), applock.ErrTimeout)
		require.NoError(w, world.Increment(tx))
		if w.Engine != testdb.SQLite {
			awaitRenewals(w, w.DB, h, 2)
			require.NoError(w, fenced(h.Context(), w.DB, world.Nothing))
		}
		require.NoError(w, tx.Commit().Error)
		assert.True(w, w.Busy("job"))

		w.SkipOn("a transaction with the write lock cannot wait for a lease", testdb.SQLite)
		tx = w.Begin(w.Rival)
		waiter := world.Start(func() error { return applock.Acquire(tx, []string{"job"}) })
		awaitRenewals(w, w.DB, h, 1)
		require.NoError(w, h.Release())
		require.NoError(w, <-waiter)
		assert.True(w, leased(w, w.DB, "job"))
	})
}

func TestFenceFailsOnceThereIsASuccessor(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		for name, succeed := range map[string]func(name string){
			"lease":       func(name string) { w.LockSession(w.Rival, name) },
			"transaction": w.AwaitFree,
			"purge": func(string) {
				_, err := applock.PurgeLocks(w.Rival, 0)
				require.NoError(w, err)
			},
		} {
			h := w.LockSession(w.DB, name, applock.Heartbeat(time.Hour))
			require.NoError(w, fenced(h.Context(), w.DB, world.Nothing))
			expire(w, w.Rival)
			succeed(name)
			assert.ErrorIs(w, fenced(h.Context(), w.DB, w.MustNotRun), applock.ErrLockLost, name)
			assert.ErrorIs(w, context.Cause(h.Context()), applock.ErrLockLost, name)
			assert.ErrorIs(w, h.Release(), applock.ErrLockLost, name)
			assert.Equal(w, name == "lease", w.Busy(name), "the old holder leaves its successor alone")
		}
	})
}

func TestSuccessorWaitsForAFencedTransaction(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.CreateCounter()
		h := w.LockSession(w.DB, "job", applock.Heartbeat(time.Hour))
		expire(w, w.Rival)
		var next <-chan error
		require.NoError(w, fenced(h.Context(), w.DB, func(tx *gorm.DB) error {
			assert.True(w, w.Busy("job") && leased(w, w.Rival, "job"))
			next = world.Start(func() error { return applock.WithAppLock(w.Rival, "job", world.Increment) })
			w.AwaitWaiters(w.Rival, "job", 1)
			return world.Increment(tx)
		}))
		require.NoError(w, <-next)
		assert.Equal(w, 2, w.Total())
	})
}

func TestFenceOnAnotherDatabaseKeepsTheLease(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		h := w.LockSession(w.DB, "job")
		other := world.NewWithTable(w.T, testdb.New(w, w.Engine))
		assert.ErrorIs(w, fenced(h.Context(), other.DB, w.MustNotRun), applock.ErrUnsupported)
		assert.NoError(w, fenced(h.Context(), w.Rival, world.Nothing))
		assert.NoError(w, h.Release())
	})
}

func TestLongFencedTransactionKeepsItsLease(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		h := w.LockSession(w.DB, "job", quick)
		for _, name := range world.Numbered(20) { // enough for the server to prefer a scan of the table
			w.LockSession(w.DB, name, quick)
		}
		require.NoError(w, fenced(h.Context(), w.DB, func(*gorm.DB) error {
			awaitRenewals(w, w.Rival, h, 6)
			return nil
		}))
		assert.NoError(w, h.Release())
	}, servers...)
}

func TestSQLitesOneWriterEndsALeaseThatItKeepsFromRenewal(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		h := w.LockSession(w.DB, "job", applock.Heartbeat(beat/2))
		w.Hold(w.Rival, "other")
		<-h.Context().Done()
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
		assert.ErrorContains(w, h.Release(), "write lock")
	}, testdb.SQLite)
}

func TestLockedLeaseRowCostsOnlyThatLease(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		pools := map[string]*gorm.DB{"stuck": w.DB}
		if w.MariaDB {
			pools["stuck with MySQL's statements"] = withoutVersion(w)
		}
		for name, db := range pools {
			stuck := w.LockSession(db, name, quick)
			infos, err := applock.Inspect(w.Rival, name)
			require.NoError(w, err)
			other := w.LockSession(db, "other", quick)
			require.NoError(w, w.Begin(w.Rival).Exec("UPDATE applock_locks SET writes = 0 WHERE id = ?", infos[0].Key).Error)
			<-stuck.Context().Done()
			awaitRenewals(w, w.Rival, other, 1)
			require.NoError(w, other.Release())
		}
	}, servers...)
}

func TestTerminateRevokesOneLeaseAndKeepsItsTerm(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		const name = `it's "a" job? 🔒`
		start := time.Now()
		h, other := w.LockSession(w.DB, name, quick), w.LockSession(w.DB, "other", quick)
		infos, err := applock.Inspect(w.Rival)
		require.NoError(w, err)
		require.Len(w, infos, 2)
		info := infos[0]
		assert.Equal(w, []any{name, true, "Session", applock.Exclusive}, []any{info.Resource, info.Granted, info.Owner, info.Mode})
		assert.NotEmpty(w, info.Host)
		assert.Contains(w, info.Program, "table.test")
		assert.InDelta(w, 0, info.Age, float64(time.Since(start)+time.Second))

		require.NoError(w, applock.Terminate(w.Rival, info))
		<-h.Context().Done()
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
		next := w.LockSession(w.Rival, name)
		assert.GreaterOrEqual(w, time.Since(start), 5*beat-10*time.Millisecond)
		assert.ErrorIs(w, applock.Terminate(w.Rival, info), applock.ErrNotHeld)
		info.Key = "l' OR ''='"
		assert.ErrorIs(w, applock.Terminate(w.Rival, info), applock.ErrInvalid)
		assert.NoError(w, next.Release())
		assert.NoError(w, other.Release())
	})
}

func TestTokenGrowsAlsoAfterAPurge(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		kept := w.LockSession(w.DB, "kept")
		var last int64
		for round := range 5 {
			h := w.LockSession([]*gorm.DB{w.DB, w.Rival}[round%2], "job")
			assert.Greater(w, token(w.T, h), last)
			last = token(w.T, h)
			require.NoError(w, h.Release())
			if round == 3 {
				w.AwaitFree("job")
			}
			if round%2 == 1 {
				w.AwaitFree("plain")
				purged, err := applock.PurgeLocks(w.DB, time.Hour)
				assert.True(w, purged == 0 && err == nil, err)
				purged, err = applock.PurgeLocks(w.DB, 0)
				require.NoError(w, err)
				assert.EqualValues(w, 4, purged)
				assert.EqualValues(w, 4, rowCount(w), "the rows of the lease that stands, and that of the tokens")
			}
		}
		assert.True(w, w.Busy("kept"))
		assert.NoError(w, fenced(kept.Context(), w.DB, world.Nothing))
		_, ok := applock.Token(w.Context())
		assert.False(w, ok)
	})
}

func TestPurgeWaitsForNoHolder(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		require.NoError(w, applock.WithAppLocks(w.DB, world.Numbered(700), world.Nothing))
		w.Hold(w.DB, "n:7")
		purged, err := applock.PurgeLocks(w.Rival, 0)
		require.NoError(w, err)
		assert.EqualValues(w, 699, purged)
		assert.True(w, w.Busy("n:7"))
	}, servers...)
}

func TestLeasesShareOneStatement(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		count := world.Size(30, 1000)
		for _, name := range world.Numbered(count) {
			w.LockSession(w.DB, name, applock.Heartbeat(time.Hour))
		}
		h := w.LockSession(w.DB, "quick", quick)
		trips := world.RoundTrips(w, proxy, func() error { awaitRenewals(w, w.Rival, h, 1); return nil })
		if w.IsMySQLItself() { // so short a heartbeat takes a transaction there
			assert.LessOrEqual(w, trips, int64(8))
		} else {
			assert.LessOrEqual(w, trips, int64(1))
		}
		var renewed int
		require.NoError(w, w.Rival.Raw("SELECT COUNT(*) FROM applock_locks WHERE expires_at > taken_at + term").Scan(&renewed).Error)
		assert.Equal(w, count+1, renewed)
	}, servers...)
}

func TestHolderThatIsUnawareOfTerminateLearnsAtTheRelease(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		h := w.LockSession(w.DB, "job", applock.Heartbeat(time.Hour))
		infos, err := applock.Inspect(w.Rival, "job")
		require.NoError(w, err)
		require.Len(w, infos, 1)
		require.NoError(w, applock.Terminate(w.Rival, infos[0]))
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
		assert.True(w, w.Busy("job"), "the lease keeps its term")
	})
}

func TestReleaseLeavesALostLeaseToExpire(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		h := w.LockSession(w.DB, "job", quick)
		infos, err := applock.Inspect(w.Rival, "job")
		require.NoError(w, err)
		require.Len(w, infos, 1)
		// This keeps the lease from renewal, and has its term outlast the test.
		tx := w.Begin(w.Rival)
		require.NoError(w, tx.Exec("UPDATE applock_locks SET expires_at = expires_at + 1000 * term WHERE id = ?", infos[0].Key).Error)
		<-h.Context().Done()
		require.NoError(w, tx.Commit().Error)
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
		assert.True(w, w.Busy("job"))
	}, servers...)
}

func TestRenewedTermCountsFromBeforeALateAnswer(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		synctest.Test(w.T, func(t *testing.T) {
			w := world.NewWithTable(t, w.Database)
			var sent time.Time
			db := w.Configured(&gorm.Config{Logger: world.AfterStatement("expires_at = CASE WHEN expires_at >", func() {
				if !sent.IsZero() {
					<-t.Context().Done()
					return
				}
				sent = time.Now()
				time.Sleep(time.Second) // on the bubble's clock
			})})
			const heartbeat = 5 * time.Second
			h := w.LockSession(db, "job", applock.Heartbeat(heartbeat))
			<-h.Context().Done()
			assert.Equal(t, 4*heartbeat, time.Since(sent))
		})
	}, testdb.SQLite)
}
