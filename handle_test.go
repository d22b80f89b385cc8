package applock_test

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
)

func (w *world) needsSessionLocks() { w.skipOn("it has no session locks", testdb.SQLite) }

// lockSession holds a session lock until the test ends, at the latest.
func (w *world) lockSession(db *gorm.DB, name string, opts ...applock.Option) *applock.Handle {
	w.Helper()
	h, err := applock.Wrap(db).LockSession(name, opts...)
	require.NoError(w, err)
	w.Cleanup(func() { _ = h.Release() })
	return h
}

// sessionBusy reports whether db is refused a session lock.
func (w *world) sessionBusy(db *gorm.DB, name string, opts ...applock.Option) bool {
	w.Helper()
	h, ok, err := applock.Wrap(db).TryLockSession(name, opts...)
	assert.NoError(w, err)
	if ok {
		assert.NoError(w, h.Release())
	}
	return !ok
}

// pinned calls fn with a handle whose requests skip the local queue.
func (w *world) pinned(fn func(db *gorm.DB)) {
	require.NoError(w, w.db.Connection(func(db *gorm.DB) error {
		fn(db)
		return nil
	}))
}

func (conformance) HandleOutlivesItsContext(w *world) {
	if w.Engine == testdb.SQLite {
		_, ok, err := applock.TryLockSession(w.db, "shard")
		assert.False(w, ok)
		assert.ErrorIs(w, err, applock.ErrUnsupported)
		assert.ErrorIs(w, applock.Lead(w.db, "shard", idle), applock.ErrUnsupported)
		assert.ErrorIs(w, applock.Fence(w.begin(w.db)), applock.ErrUnsupported)
		return
	}
	var events recorder
	ctx, cancel := context.WithCancel(w.Context())
	h := w.lockSession(w.db.WithContext(ctx), "shard", applock.Observe(&events))
	cancel()
	assert.NoError(w, h.Context().Err())
	assert.True(w, w.busy("shard"))
	assert.True(w, w.sessionBusy(w.rival, "shard"))
	assert.True(w, w.sessionBusy(w.rival, "shard", applock.Timeout(10*brief)))

	inParallel(2, func(int) { assert.NoError(w, h.Release()) })
	assert.Equal(w, context.Canceled, context.Cause(h.Context()))
	assert.False(w, w.busy("shard"))
	assert.False(w, w.busy("shard:%fence"))
	assert.Len(w, events.of(applock.EventEnd), 1)
	assert.Zero(w, sqlDB(w, w.db).Stats().InUse)
}

func (conformance) SharedConnectionNeverGrantsANameTwice(w *world) {
	w.needsSessionLocks()
	w.lockSession(w.db, "other")
	h := w.lockSession(w.db, "shard")
	assert.True(w, w.sessionBusy(w.db, "shard"))
	w.pinned(func(db *gorm.DB) {
		assert.True(w, w.sessionBusy(db, "shard"))
		assert.True(w, w.sessionBusy(db, "shard", applock.Shared))
	})
	require.NoError(w, h.Release())

	var inside atomic.Int64
	inParallel(8, func(int) {
		for range 10 {
			h, ok, err := applock.TryLockSession(w.db, "shard")
			if assert.NoError(w, err) && ok {
				assert.EqualValues(w, 1, inside.Add(1))
				assert.True(w, w.busy("shard"))
				inside.Add(-1)
				assert.NoError(w, h.Release())
			}
		}
	})
	assert.False(w, w.busy("shard"))
}

func (conformance) SharersOfASessionLock(w *world) {
	w.needsSharedModes()
	for _, size := range []int{2, 0} {
		sqlDB(w, w.db).SetMaxOpenConns(size)
		first, second := w.lockSession(w.db, "rates", applock.Shared), w.lockSession(w.db, "rates", applock.Shared, noWait)
		require.NoError(w, first.Release())
		assert.True(w, w.busy("rates"))
		require.NoError(w, second.Release())
		assert.False(w, w.busy("rates"))
	}
	inParallel(4, func(int) {
		db := w.pool()
		for range 10 {
			assert.False(w, w.sessionBusy(db, "rates", applock.Shared))
		}
	})
}

func (conformance) WaitDoesNotHoldUpOtherHandles(w *world) {
	w.needsSessionLocks()
	for _, size := range []int{2, 3, 0} { // the smallest has no connection to wait on
		sqlDB(w, w.db).SetMaxOpenConns(size)
		kept, theirs := w.lockSession(w.db, "kept"), w.lockSession(w.rival, "wanted")
		ctx, cancel := context.WithCancel(w.Context())
		canceled := start(func() error { return applock.WithSessionLock(w.db.WithContext(ctx), "wanted", idle) })
		w.awaitWaiters(w.db, "wanted", 1)
		assert.False(w, w.sessionBusy(w.db, "third"))
		cancel()
		assert.ErrorIs(w, <-canceled, applock.ErrCanceled)

		granted := start(func() error { return applock.WithSessionLock(w.db, "wanted", idle) })
		w.awaitWaiters(w.db, "wanted", 1)
		require.NoError(w, theirs.Release())
		assert.NoError(w, <-granted)
		assert.NoError(w, kept.Release())
		w.awaitFree("wanted")
	}
}

func (conformance) LostConnectionEndsAllItsHandles(w *world) {
	w.needsSessionLocks()
	slow := w.lockSession(w.db, "a", applock.Heartbeat(time.Hour))
	id := w.holderOf("a")
	fast := w.lockSession(w.db, "b", applock.Heartbeat(500*time.Millisecond))
	w.Kill(w, id)
	for _, h := range []*applock.Handle{slow, fast} {
		<-h.Context().Done()
		assert.ErrorIs(w, context.Cause(h.Context()), applock.ErrLockLost)
	}
	assert.NoError(w, applock.WithSessionLock(w.db, "a", idle), "although the lost handle was not released")
	for range 2 {
		assert.ErrorIs(w, slow.Release(), applock.ErrLockLost)
	}
}

func TestRequestMovesOnFromAConnectionThatDiedUnnoticed(t *testing.T) {
	each(t, func(w *world) {
		h := w.lockSession(w.db, "a", applock.Heartbeat(time.Hour))
		w.Kill(w, w.holderOf("a"))
		w.awaitFree("a")
		assert.False(w, w.sessionBusy(w.db, "b"))
		assert.ErrorIs(w, context.Cause(h.Context()), applock.ErrLockLost)
	}, servers...)
}

func TestThousandHandlesShareConnections(t *testing.T) { //nolint:paralleltest // it counts goroutines
	for _, e := range servers {
		t.Run(string(e), func(t *testing.T) {
			w := newWorld(t, testdb.New(t, e))
			w.skipOnBabelfish("has room for few session locks")
			names, before := numbered(1000), runtime.NumGoroutine()
			inParallel(20, func(worker int) {
				for _, name := range names[worker*50:][:50] {
					w.lockSession(w.db, name)
				}
			})
			assert.Equal(w, 1, sqlDB(w, w.db).Stats().InUse)
			assert.Less(w, runtime.NumGoroutine(), before+50)
			assert.Empty(w, w.takes(w.rival, nil, names, 1))
		})
	}
}

func TestLocksThatWereWaitedForShareConnectionsToo(t *testing.T) {
	each(t, func(w *world) {
		names := numbered(12)
		var theirs []*applock.Handle
		var all sync.WaitGroup
		for _, name := range names {
			theirs = append(theirs, w.lockSession(w.rival, name))
			all.Go(func() { w.lockSession(w.db, name) })
			w.awaitWaiters(w.db, name, 1)
		}
		for _, h := range theirs {
			require.NoError(w, h.Release())
		}
		all.Wait()
		assert.LessOrEqual(w, sqlDB(w, w.db).Stats().InUse, 4)
		assert.Empty(w, w.takes(w.rival, nil, names, 1))
	}, servers...)
}

func TestSessionLocksOnASmallPool(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		pool := sqlDB(w, w.db)
		pool.SetMaxOpenConns(2)
		w.hold(w.rival, "theirs")
		require.NoError(w, applock.WithSessionLock(w.db, "job", func(ctx context.Context) error {
			assert.ErrorIs(w, applock.WithSessionLock(w.db, "theirs", idle, noWait), applock.ErrTimeout)
			return applock.WithSessionLock(w.db.WithContext(ctx), "step", func(ctx context.Context) error {
				// The holders still count under the new size, so two waiters leave a connection.
				pool.SetMaxOpenConns(3)
				var waiters []<-chan error
				var handles []*applock.Handle
				for _, name := range []string{"x", "y"} {
					handles = append(handles, w.lockSession(w.rival, name))
					waiters = append(waiters, start(func() error { return applock.WithSessionLock(w.db, name, idle) }))
					w.awaitWaiters(w.db, name, 1)
				}
				err := applock.WithAppLock(w.db.WithContext(ctx), "counter", increment, applock.Timeout(patience/4))
				for i, h := range handles {
					assert.NoError(w, h.Release())
					assert.NoError(w, <-waiters[i])
				}
				return err
			}, noWait)
		}))
	}, servers...)
}

func TestCanceledRequestLeavesTheOtherHandles(t *testing.T) {
	each(t, func(w *world) {
		w, proxy := w.proxied()
		kept := w.lockSession(w.db, "kept", applock.Heartbeat(time.Hour))
		resume := proxy.Stall()
		ctx, cancel := context.WithCancel(w.Context())
		done := start(func() error { return applock.WithSessionLock(w.db.WithContext(ctx), "late", idle) })
		w.awaitWaiters(w.db, "late", 1)
		cancel()
		assert.ErrorIs(w, <-done, applock.ErrCanceled, "while its statement is under way")
		resume()
		assert.False(w, w.sessionBusy(w.db, "next"))
		w.awaitFree("late")
		assert.NoError(w, kept.Release())
	}, servers...)
}

func TestPanickingLoggerLeavesTheOtherHandles(t *testing.T) {
	each(t, func(w *world) {
		kept := w.lockSession(w.db, "kept")
		for _, statement := range []string{"sp_getapplock|pg_try_advisory|GET_LOCK", `APPLOCK_MODE.*\s+EXEC|^SELECT WHERE|LEAST\(1`} {
			log := &panicsOn{Interface: logger.Discard, statement: regexp.MustCompile(statement)}
			assert.PanicsWithValue(w, errBoom, func() { _ = applock.WithSessionLock(w.db.Session(&gorm.Session{Logger: log}), "a", idle) })
			assert.False(w, w.busy("a"))
			assert.False(w, w.sessionBusy(w.db, "a"))
		}
		assert.True(w, w.busy("kept"))
		assert.NoError(w, kept.Release())
	}, servers...)
}

func TestFailedStatementLeavesTheOtherHandlesOnPostgres(t *testing.T) {
	each(t, func(w *world) {
		// An unlock fails on demand: that of a request's companion, and then a release.
		require.NoError(w, w.rival.Exec(`CREATE SCHEMA flaky; CREATE SEQUENCE public.failures MINVALUE 0; SELECT setval('public.failures', 1);
			CREATE FUNCTION flaky.pg_advisory_unlock(key bigint) RETURNS boolean LANGUAGE plpgsql AS
			'BEGIN IF nextval(''public.failures'') = 1 THEN RAISE query_canceled; END IF; RETURN pg_catalog.pg_advisory_unlock(key); END'`).Error)
		w.DSN += "&search_path=flaky,public,pg_catalog"
		db := w.pool()
		failNextUnlock := func() { require.NoError(w, w.rival.Exec("SELECT setval('public.failures', 0)").Error) }
		kept := w.lockSession(db, "kept")

		failNextUnlock()
		_, _, err := applock.TryLockSession(db, "a")
		assert.Error(w, err)
		assert.False(w, w.sessionBusy(w.rival, "a"))

		h := w.lockSession(db, "a")
		failNextUnlock()
		assert.NoError(w, h.Release())
		assert.False(w, w.sessionBusy(w.rival, "a"))
		assert.True(w, w.busy("kept"))
		assert.NoError(w, kept.Release())
	}, testdb.Postgres)
}

func TestWaiterDoesNotHoldUpAConcurrentIndexOnPostgres(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		var waiter <-chan error
		require.NoError(w, applock.WithSessionLock(w.db, "migration", func(ctx context.Context) error {
			waiter = start(func() error { return applock.WithSessionLock(w.rival, "migration", idle) })
			for i := range 3 {
				w.awaitServerWaiters(1)
				if err := w.db.WithContext(ctx).Exec(fmt.Sprintf("CREATE INDEX CONCURRENTLY i%d ON counters (total)", i)).Error; err != nil {
					return err
				}
			}
			return nil
		}))
		assert.NoError(w, <-waiter)
	}, testdb.Postgres)
}

func TestHolderThatWaitedDoesNotHoldUpAConcurrentIndexOnPostgres(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		theirs := w.lockSession(w.rival, "migration")
		index := make(chan error, 1)
		waiter := start(func() error {
			return applock.WithSessionLock(w.db, "migration", func(context.Context) error { return <-index }, applock.Heartbeat(time.Second))
		})
		w.awaitServerWaiters(1)
		ctx, cancel := context.WithTimeout(w.Context(), patience/4)
		defer cancel()
		built := make(chan struct{})
		go func() {
			defer close(built)
			index <- w.rival.WithContext(ctx).Exec("CREATE INDEX CONCURRENTLY ON counters (total)").Error
		}()
		w.await("the index to wait for the waiter's transaction", func() bool {
			var waits bool
			require.NoError(w, w.rival.Raw("SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'virtualxid'").Scan(&waits).Error)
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
	each(t, func(w *world) {
		w.DSN += map[testdb.Engine]string{testdb.Postgres: "&idle_in_transaction_session_timeout=100", testdb.MySQL: "&wait_timeout=2"}[w.Engine]
		w, proxy := w.proxied()
		h := w.lockSession(w.db, "job", applock.Heartbeat(500*time.Millisecond))
		defer proxy.Stall()()
		assert.NoError(w, applock.WithSessionLock(w.rival, "job", idle, applock.Timeout(patience/4)))
		<-h.Context().Done()
	}, testdb.Postgres, testdb.MySQL)
}
