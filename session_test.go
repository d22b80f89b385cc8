package applock_test

import (
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func idle(context.Context) error { return nil }

func TestSessionLockSpansTransactionsAndEndsWithFn(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		for name, c := range map[string]struct {
			end    func(cancel func()) error
			ending ending
			err    error
		}{
			"success":      {func(func()) error { return nil }, ending{returned: true}, nil},
			"error":        {func(func()) error { return errBoom }, ending{returned: true}, errBoom},
			"cancellation": {func(cancel func()) error { cancel(); return context.Canceled }, ending{returned: true}, context.Canceled},
			"panic":        {func(func()) error { panic(errBoom) }, ending{panicked: errBoom}, nil},
			"Goexit":       {func(func()) error { runtime.Goexit(); return nil }, ending{}, nil},
		} {
			ctx, cancel := context.WithCancel(w.Context())
			var err error
			got := endingOf(func() {
				err = applock.Wrap(w.db).WithContext(ctx).WithSessionLock("job", func(ctx context.Context) error {
					assert.NoError(w, w.db.WithContext(ctx).Transaction(increment))
					defer func() { assert.True(w, w.busy("job"), name) }()
					assert.ErrorIs(w, applock.WithSessionLock(w.rival, "job", idle, applock.Timeout(brief)), applock.ErrTimeout)
					return c.end(cancel)
				})
			})
			assert.Equal(w, c.ending, got, name)
			assert.ErrorIs(w, err, c.err, name)
			cancel()
			assert.False(w, w.busy("job"), name)
			assert.Zero(w, sqlDB(w, w.db).Stats().InUse)
		}
		assert.Equal(w, 5, w.total())
	}, servers...)
}

func TestSessionLockRefusals(t *testing.T) {
	each(t, func(w *world) {
		if w.Engine != testdb.SQLite {
			require.NoError(w, applock.WithSessionLock(w.db, "job", func(ctx context.Context) error {
				return applock.WithSessionLock(w.db.WithContext(ctx), "step", func(ctx context.Context) error {
					assert.ErrorIs(w, applock.WithSessionLock(w.db.WithContext(ctx), "job", idle, applock.Retry(1000)), applock.ErrDeadlock)
					assert.ErrorIs(w, applock.WithAppLock(w.db.WithContext(ctx), "step", w.mustNotRun), applock.ErrDeadlock)
					return nil
				})
			}))
			sqlDB(w, w.db).SetMaxOpenConns(1)
		}
		assert.ErrorIs(w, applock.WithSessionLock(w.db, "job", idle), applock.ErrUnsupported)
	})
}

func TestHeartbeatKeepsAnIdleConnectionAlive(t *testing.T) {
	each(t, func(w *world) {
		w, proxy := w.proxied()
		proxy.CutIdle(2 * time.Second)
		assert.NoError(w, applock.WithSessionLock(w.db, "job", func(ctx context.Context) error {
			before := proxy.RoundTrips()
			w.await("heartbeats for longer than the idle limit", func() bool { return ctx.Err() != nil || proxy.RoundTrips() > before+5 })
			assert.True(w, w.busy("job"))
			return context.Cause(ctx)
		}, applock.Heartbeat(500*time.Millisecond)))
	}, servers...)
}

func (w *world) holderOf(name string) int64 {
	if w.Babelfish { // it has no sys.dm_tran_locks
		var id int64
		require.NoError(w, w.rival.Raw("SELECT pid FROM pg_catalog.pg_locks WHERE locktype = 'advisory'").Scan(&id).Error)
		return id
	}
	infos, err := applock.Inspect(w.rival, name)
	require.NoError(w, err)
	require.NotEmpty(w, infos)
	return infos[0].SessionID
}

func TestKilledSessionEndsTheContextEveryTime(t *testing.T) {
	each(t, func(w *world) {
		inParallel(map[bool]int{false: 20, true: 1}[w.Babelfish], func(worker int) {
			name := applock.Name("job", worker)
			db := w.pool() // or the workers would share the connection that is killed
			for range 5 {
				assert.ErrorIs(w, applock.WithSessionLock(db, name, func(ctx context.Context) error {
					w.Kill(w, w.holderOf(name))
					<-ctx.Done()
					assert.ErrorIs(w, context.Cause(ctx), applock.ErrLockLost)
					return nil
				}, applock.Heartbeat(500*time.Millisecond)), applock.ErrLockLost)
			}
		})
	}, servers...)
}

func TestLossBetweenHeartbeatsShowsAtTheRelease(t *testing.T) {
	each(t, func(w *world) {
		err := applock.WithSessionLock(w.db, "job", func(context.Context) error {
			w.Kill(w, w.holderOf("job"))
			w.awaitFree("job")
			return errBoom
		}, applock.Heartbeat(time.Hour))
		assert.ErrorIs(w, err, applock.ErrLockLost)
		assert.ErrorIs(w, err, errBoom)
	}, servers...)
}

func TestSilentPartitionEndsTheContext(t *testing.T) {
	each(t, func(w *world) {
		w, proxy := w.proxied()
		assert.ErrorIs(w, applock.WithSessionLock(w.db, "job", func(ctx context.Context) error {
			defer proxy.Stall()()
			<-ctx.Done()
			return nil
		}, applock.Heartbeat(brief)), applock.ErrLockLost)
		w.awaitFree("job")
	}, servers...)
}

func TestSessionHoldersLeaveAConnectionForTheirWork(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		sqlDB(w, w.db).SetMaxOpenConns(2)
		inParallel(50, func(worker int) {
			assert.NoError(w, applock.WithSessionLock(w.db, applock.Name("job", worker), func(ctx context.Context) error {
				return applock.WithAppLock(w.db.WithContext(ctx), "counter", increment)
			}))
		})
		assert.Equal(w, 50, w.total())
	}, servers...)
}

func TestSessionLockThroughPgBouncer(t *testing.T) {
	t.Parallel()
	w := newWorld(t, testdb.New(t, testdb.Postgres).Bounced(t))
	// PgBouncer hands out the session that was used last, which would be the holder's.
	require.NoError(t, applock.WithSessionLock(w.db, "job", func(context.Context) error {
		for range 5 {
			assert.ErrorIs(t, applock.WithSessionLock(w.rival, "job", idle, noWait), applock.ErrTimeout)
			assert.True(t, w.busy("job"))
		}
		return nil
	}))
	infos, err := applock.Inspect(w.rival, "job")
	require.NoError(t, err)
	assert.Empty(t, infos, "nothing is stranded")
}

func TestSessionLockHoldsNoSnapshotOnPostgres(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		assert.NoError(w, applock.WithSessionLock(w.db, "migration", func(ctx context.Context) error {
			return w.db.Session(&gorm.Session{Context: ctx}).Exec("CREATE INDEX CONCURRENTLY ON counters (total)").Error
		}))
	}, testdb.Postgres)
}

func TestWaiterLeavesTheSessionHoldersWorkItsConnection(t *testing.T) {
	each(t, func(w *world) {
		sqlDB(w, w.db).SetMaxOpenConns(2)
		var waiter <-chan error
		require.NoError(w, applock.WithSessionLock(w.db, "job", func(ctx context.Context) error {
			waiter = start(func() error { return applock.WithAppLock(w.db, "job", nothing) })
			w.awaitWaiters(w.db, "job", 1)
			return applock.WithAppLock(w.db.WithContext(ctx), "work", nothing)
		}))
		assert.NoError(w, <-waiter)
	}, servers...)
}

func TestSessionLockOutlastsPostgresIdleLimit(t *testing.T) {
	each(t, func(w *world) {
		w.DSN += "&idle_in_transaction_session_timeout=100"
		w, proxy := w.proxied()
		assert.NoError(w, applock.WithSessionLock(w.db, "job", func(ctx context.Context) error {
			before := proxy.RoundTrips()
			w.await("a heartbeat", func() bool { return ctx.Err() != nil || proxy.RoundTrips() > before })
			return nil
		}, applock.Heartbeat(time.Second)))
	}, testdb.Postgres)
}
