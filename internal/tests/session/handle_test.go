package session_test

import (
	"context"
	"fmt"
	"regexp"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func needsSessionLocks(w *world.World) {
	if !w.Table {
		w.SkipOn("it has no session locks", testdb.SQLite)
	}
}

// sessionBusy reports whether db is refused a session lock.
func sessionBusy(w *world.World, db *gorm.DB, name string, opts ...applock.Option) bool {
	w.Helper()
	h, ok, err := applock.Wrap(db).TryLockSession(name, opts...)
	assert.NoError(w, err)
	if ok {
		assert.NoError(w, h.Release())
	}
	return !ok
}

// pinned calls fn with a handle whose requests skip the local queue.
func pinned(w *world.World, fn func(db *gorm.DB)) {
	require.NoError(w, w.DB.Connection(func(db *gorm.DB) error {
		fn(db)
		return nil
	}))
}

func (conformance) HandleOutlivesItsContext(w *world.World) {
	if w.Engine == testdb.SQLite && !w.Table {
		_, ok, err := applock.TryLockSession(w.DB, "shard")
		assert.False(w, ok)
		assert.ErrorIs(w, err, applock.ErrUnsupported)
		assert.ErrorIs(w, applock.Lead(w.DB, "shard", world.Idle), applock.ErrUnsupported)
		assert.ErrorIs(w, applock.Fence(w.Begin(w.DB)), applock.ErrUnsupported)
		return
	}
	var events world.Recorder
	ctx, cancel := context.WithCancel(w.Context())
	h := w.LockSession(w.DB.WithContext(ctx), "shard", applock.Observe(&events))
	cancel()
	assert.NoError(w, h.Context().Err())
	assert.True(w, w.Busy("shard"))
	assert.True(w, sessionBusy(w, w.Rival, "shard"))
	assert.True(w, sessionBusy(w, w.Rival, "shard", applock.Timeout(10*world.Brief)))

	world.InParallel(2, func(int) { assert.NoError(w, h.Release()) })
	assert.Equal(w, context.Canceled, context.Cause(h.Context()))
	assert.False(w, w.Busy("shard"))
	assert.False(w, w.Busy("shard:%fence"))
	assert.Len(w, events.Of(applock.EventEnd), 1)
	assert.Zero(w, world.SQLDB(w, w.DB).Stats().InUse)
}

func (conformance) SharedConnectionNeverGrantsANameTwice(w *world.World) {
	needsSessionLocks(w)
	w.LockSession(w.DB, "other")
	h := w.LockSession(w.DB, "shard")
	assert.True(w, sessionBusy(w, w.DB, "shard"))
	pinned(w, func(db *gorm.DB) {
		assert.True(w, sessionBusy(w, db, "shard"))
		assert.True(w, sessionBusy(w, db, "shard", applock.Shared))
	})
	require.NoError(w, h.Release())

	var inside atomic.Int64
	world.InParallel(8, func(int) {
		for range 10 {
			h, ok, err := applock.TryLockSession(w.DB, "shard")
			if assert.NoError(w, err) && ok {
				assert.EqualValues(w, 1, inside.Add(1))
				assert.True(w, w.Busy("shard"))
				inside.Add(-1)
				assert.NoError(w, h.Release())
			}
		}
	})
	assert.False(w, sessionBusy(w, w.Rival, "shard")) // on SQLite a renewal of "other" can make every transaction's name busy
}

func (conformance) SharersOfASessionLock(w *world.World) {
	w.NeedsSharedModes()
	for _, size := range []int{2, 0} {
		world.SQLDB(w, w.DB).SetMaxOpenConns(size)
		first, second := w.LockSession(w.DB, "rates", applock.Shared), w.LockSession(w.DB, "rates", applock.Shared, world.NoWait)
		require.NoError(w, first.Release())
		assert.True(w, w.Busy("rates"))
		require.NoError(w, second.Release())
		assert.False(w, w.Busy("rates"))
	}
	world.InParallel(4, func(int) {
		db := w.Pool()
		for range 10 {
			assert.False(w, sessionBusy(w, db, "rates", applock.Shared))
		}
	})
}

func (conformance) WaitDoesNotHoldUpOtherHandles(w *world.World) {
	needsSessionLocks(w)
	for _, size := range []int{2, 3, 0} { // the smallest has no connection to wait on
		world.SQLDB(w, w.DB).SetMaxOpenConns(size)
		kept, theirs := w.LockSession(w.DB, "kept"), w.LockSession(w.Rival, "wanted")
		ctx, cancel := context.WithCancel(w.Context())
		canceled := world.Start(func() error { return applock.WithSessionLock(w.DB.WithContext(ctx), "wanted", world.Idle) })
		w.AwaitWaiters(w.DB, "wanted", 1)
		assert.False(w, sessionBusy(w, w.DB, "third"))
		cancel()
		assert.ErrorIs(w, <-canceled, applock.ErrCanceled)

		granted := world.Start(func() error { return applock.WithSessionLock(w.DB, "wanted", world.Idle) })
		w.AwaitWaiters(w.DB, "wanted", 1)
		require.NoError(w, theirs.Release())
		assert.NoError(w, <-granted)
		assert.NoError(w, kept.Release())
		w.AwaitFree("wanted")
	}
}

func (conformance) LostConnectionEndsAllItsHandles(w *world.World) {
	needsSessionLocks(w)
	slow := w.LockSession(w.DB, "a", applock.Heartbeat(time.Hour))
	id := holderOf(w, "a")
	fast := w.LockSession(w.DB, "b", applock.Heartbeat(500*time.Millisecond))
	w.Kill(w, id)
	for _, h := range []*applock.Handle{slow, fast} {
		<-h.Context().Done()
		assert.ErrorIs(w, context.Cause(h.Context()), applock.ErrLockLost)
	}
	assert.NoError(w, applock.WithSessionLock(w.DB, "a", world.Idle), "although the lost handle was not released")
	for range 2 {
		assert.ErrorIs(w, slow.Release(), applock.ErrLockLost)
	}
}

func TestRequestMovesOnFromAConnectionThatDiedUnnoticed(t *testing.T) {
	world.Each(t, func(w *world.World) {
		h := w.LockSession(w.DB, "a", applock.Heartbeat(time.Hour))
		w.Kill(w, holderOf(w, "a"))
		w.AwaitFree("a")
		assert.False(w, sessionBusy(w, w.DB, "b"))
		assert.ErrorIs(w, context.Cause(h.Context()), applock.ErrLockLost)
	}, world.Servers...)
}

func TestThousandHandlesShareConnections(t *testing.T) { //nolint:paralleltest // it counts goroutines
	for _, e := range world.Servers {
		t.Run(string(e), func(t *testing.T) {
			w := world.New(t, testdb.New(t, e))
			w.SkipOnBabelfish("has room for few session locks")
			names, before := world.Numbered(1000), runtime.NumGoroutine()
			world.InParallel(20, func(worker int) {
				for _, name := range names[worker*50:][:50] {
					w.LockSession(w.DB, name)
				}
			})
			assert.Equal(w, 1, world.SQLDB(w, w.DB).Stats().InUse)
			assert.Less(w, runtime.NumGoroutine(), before+50)
			assert.Empty(w, w.Takes(w.Rival, nil, names, 1))
		})
	}
}

func TestLocksThatWereWaitedForShareConnectionsToo(t *testing.T) {
	world.Each(t, func(w *world.World) {
		names := world.Numbered(12)
		var theirs []*applock.Handle
		var all sync.WaitGroup
		for _, name := range names {
			theirs = append(theirs, w.LockSession(w.Rival, name))
			all.Go(func() { w.LockSession(w.DB, name) })
			w.AwaitWaiters(w.DB, name, 1)
		}
		for _, h := range theirs {
			require.NoError(w, h.Release())
		}
		all.Wait()
		assert.LessOrEqual(w, world.SQLDB(w, w.DB).Stats().InUse, 4)
		assert.Empty(w, w.Takes(w.Rival, nil, names, 1))
	}, world.Servers...)
}

func TestSessionLocksOnASmallPool(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		pool := world.SQLDB(w, w.DB)
		pool.SetMaxOpenConns(2)
		w.Hold(w.Rival, "theirs")
		require.NoError(w, applock.WithSessionLock(w.DB, "job", func(ctx context.Context) error {
			assert.ErrorIs(w, applock.WithSessionLock(w.DB, "theirs", world.Idle, world.NoWait), applock.ErrTimeout)
			return applock.WithSessionLock(w.DB.WithContext(ctx), "step", func(ctx context.Context) error {
				// The holders still count under the new size, so two waiters leave a connection.
				pool.SetMaxOpenConns(3)
				var waiters []<-chan error
				var handles []*applock.Handle
				for _, name := range []string{"x", "y"} {
					handles = append(handles, w.LockSession(w.Rival, name))
					waiters = append(waiters, world.Start(func() error { return applock.WithSessionLock(w.DB, name, world.Idle) }))
					w.AwaitWaiters(w.DB, name, 1)
				}
				err := applock.WithAppLock(w.DB.WithContext(ctx), "counter", world.Increment, applock.Timeout(world.Patience/4))
				for i, h := range handles {
					assert.NoError(w, h.Release())
					assert.NoError(w, <-waiters[i])
				}
				return err
			}, world.NoWait)
		}))
	}, world.Servers...)
}

func TestCanceledRequestLeavesTheOtherHandles(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		kept := w.LockSession(w.DB, "kept", applock.Heartbeat(time.Hour))
		resume := proxy.Stall()
		ctx, cancel := context.WithCancel(w.Context())
		done := world.Start(func() error { return applock.WithSessionLock(w.DB.WithContext(ctx), "late", world.Idle) })
		w.AwaitWaiters(w.DB, "late", 1)
		cancel()
		assert.ErrorIs(w, <-done, applock.ErrCanceled, "while its statement is under way")
		resume()
		assert.False(w, sessionBusy(w, w.DB, "next"))
		w.AwaitFree("late")
		assert.NoError(w, kept.Release())
	}, world.Servers...)
}

func TestPanickingLoggerLeavesTheOtherHandles(t *testing.T) {
	world.Each(t, func(w *world.World) {
		kept := w.LockSession(w.DB, "kept")
		for _, statement := range []string{"sp_getapplock|pg_try_advisory|GET_LOCK", `APPLOCK_MODE.*\s+EXEC|/; SELECT WHERE|LEAST\(1`} {
			log := &world.PanicsOn{Interface: logger.Discard, Statement: regexp.MustCompile(statement)}
			assert.PanicsWithValue(w, world.ErrBoom, func() { _ = applock.WithSessionLock(w.DB.Session(&gorm.Session{Logger: log}), "a", world.Idle) })
			assert.False(w, w.Busy("a"))
			assert.False(w, sessionBusy(w, w.DB, "a"))
		}
		assert.True(w, w.Busy("kept"))
		assert.NoError(w, kept.Release())
	}, world.Servers...)
}

func TestFailedStatementLeavesTheOtherHandlesOnPostgres(t *testing.T) {
	world.Each(t, func(w *world.World) {
		// An unlock fails on demand: that of a request's companion, and then a release.
		require.NoError(w, w.Rival.Exec(`CREATE SCHEMA flaky; CREATE SEQUENCE public.failures MINVALUE 0; SELECT setval('public.failures', 1);
			CREATE FUNCTION flaky.pg_advisory_unlock(key bigint) RETURNS boolean LANGUAGE plpgsql AS
			'BEGIN IF nextval(''public.failures'') = 1 THEN RAISE query_canceled; END IF; RETURN pg_catalog.pg_advisory_unlock(key); END'`).Error)
		w.DSN += "&search_path=flaky,public,pg_catalog"
		db := w.Pool()
		failNextUnlock := func() { require.NoError(w, w.Rival.Exec("SELECT setval('public.failures', 0)").Error) }
		kept := w.LockSession(db, "kept")

		failNextUnlock()
		_, _, err := applock.TryLockSession(db, "a")
		assert.Error(w, err)
		assert.False(w, sessionBusy(w, w.Rival, "a"))

		h := w.LockSession(db, "a")
		failNextUnlock()
		assert.NoError(w, h.Release())
		assert.False(w, sessionBusy(w, w.Rival, "a"))
		assert.True(w, w.Busy("kept"))
		assert.NoError(w, kept.Release())
	}, testdb.Postgres)
}

func TestWaiterDoesNotHoldUpAConcurrentIndexOnPostgres(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		var waiter <-chan error
		require.NoError(w, applock.WithSessionLock(w.DB, "migration", func(ctx context.Context) error {
			waiter = world.Start(func() error { return applock.WithSessionLock(w.Rival, "migration", world.Idle) })
			for i := range 3 {
				w.AwaitServerWaiters(1)
				if err := w.DB.WithContext(ctx).Exec(fmt.Sprintf("CREATE INDEX CONCURRENTLY i%d ON counters (total)", i)).Error; err != nil {
					return err
				}
			}
			return nil
		}))
		assert.NoError(w, <-waiter)
	}, testdb.Postgres)
}

func TestHolderThatWaitedDoesNotHoldUpAConcurrentIndexOnPostgres(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		theirs := w.LockSession(w.Rival, "migration")
		index := make(chan error, 1)
		waiter := world.Start(func() error {
			return applock.WithSessionLock(w.DB, "migration", func(context.Context) error { return <-index }, applock.Heartbeat(time.Second))
		})
		w.AwaitServerWaiters(1)
		ctx, cancel := context.WithTimeout(w.Context(), world.Patience/4)
		defer cancel()
		built := make(chan struct{})
		go func() {
			defer close(built)
			index <- w.Rival.WithContext(ctx).Exec("CREATE INDEX CONCURRENTLY ON counters (total)").Error
		}()
		w.Await("the index to wait for the waiter's transaction", func() bool {
			var waits bool
			require.NoError(w, w.Rival.Raw("SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'virtualxid'").Scan(&waits).Error)
			select {
			case <-built:
				return true
			default:
				return waits
			}
		})
		require.NoError(w, theirs.Release())
		assert.NoError(w, <-waiter)
	}, testdb.Postgres)
}

func TestServerEndsAFrozenHolder(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.DSN += map[testdb.Engine]string{testdb.Postgres: "&idle_in_transaction_session_timeout=100", testdb.MySQL: "&wait_timeout=2"}[w.Engine]
		w, proxy := w.BehindProxy()
		h := w.LockSession(w.DB, "job", applock.Heartbeat(500*time.Millisecond))
		defer proxy.Stall()()
		assert.NoError(w, applock.WithSessionLock(w.Rival, "job", world.Idle, applock.Timeout(world.Patience/4)))
		<-h.Context().Done()
	}, testdb.Postgres, testdb.MySQL)
}
