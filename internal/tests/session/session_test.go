package session_test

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
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestSessionLockSpansTransactionsAndEndsWithFn(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		for name, c := range map[string]struct {
			end    func(cancel func()) error
			ending world.Ending
			err    error
		}{
			"success":      {func(func()) error { return nil }, world.Ending{Returned: true}, nil},
			"error":        {func(func()) error { return world.ErrBoom }, world.Ending{Returned: true}, world.ErrBoom},
			"cancellation": {func(cancel func()) error { cancel(); return context.Canceled }, world.Ending{Returned: true}, context.Canceled},
			"panic":        {func(func()) error { panic(world.ErrBoom) }, world.Ending{Panicked: world.ErrBoom}, nil},
			"Goexit":       {func(func()) error { runtime.Goexit(); return nil }, world.Ending{}, nil},
		} {
			ctx, cancel := context.WithCancel(w.Context())
			var err error
			got := world.EndingOf(func() {
				err = applock.Wrap(w.DB).WithContext(ctx).WithSessionLock("job", func(ctx context.Context) error {
					assert.NoError(w, w.DB.WithContext(ctx).Transaction(world.Increment))
					defer func() { assert.True(w, w.Busy("job"), name) }()
					assert.ErrorIs(w, applock.WithSessionLock(w.Rival, "job", world.Idle, applock.Timeout(world.Brief)), applock.ErrTimeout)
					return c.end(cancel)
				})
			})
			assert.Equal(w, c.ending, got, name)
			assert.ErrorIs(w, err, c.err, name)
			cancel()
			assert.False(w, w.Busy("job"), name)
			assert.Zero(w, world.SQLDB(w, w.DB).Stats().InUse)
		}
		assert.Equal(w, 5, w.Total())
	}, world.Servers...)
}

func TestSessionLockRefusals(t *testing.T) {
	world.Each(t, func(w *world.World) {
		if w.Engine != testdb.SQLite {
			require.NoError(w, applock.WithSessionLock(w.DB, "job", func(ctx context.Context) error {
				return applock.WithSessionLock(w.DB.WithContext(ctx), "step", func(ctx context.Context) error {
					assert.ErrorIs(w, applock.WithSessionLock(w.DB.WithContext(ctx), "job", world.Idle, applock.Retry(1000)), applock.ErrDeadlock)
					assert.ErrorIs(w, applock.WithAppLock(w.DB.WithContext(ctx), "step", w.MustNotRun), applock.ErrDeadlock)
					return nil
				})
			}))
			world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		}
		assert.ErrorIs(w, applock.WithSessionLock(w.DB, "job", world.Idle), applock.ErrUnsupported)
	})
}

func TestHeartbeatKeepsAnIdleConnectionAlive(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		proxy.CutIdle(2 * time.Second)
		assert.NoError(w, applock.WithSessionLock(w.DB, "job", func(ctx context.Context) error {
			before := proxy.RoundTrips()
			w.Await("heartbeats for longer than the idle limit", func() bool { return ctx.Err() != nil || proxy.RoundTrips() > before+5 })
			assert.True(w, w.Busy("job"))
			return context.Cause(ctx)
		}, applock.Heartbeat(500*time.Millisecond)))
	}, world.Servers...)
}

func holderOf(w *world.World, name string) int64 {
	w.SkipWithTable("has no session to kill")
	if w.Babelfish { // it has no sys.dm_tran_locks
		var id int64
		require.NoError(w, w.Rival.Raw("SELECT pid FROM pg_catalog.pg_locks WHERE locktype = 'advisory'").Scan(&id).Error)
		return id
	}
	infos, err := applock.Inspect(w.Rival, name)
	require.NoError(w, err)
	require.NotEmpty(w, infos)
	return infos[0].SessionID
}

func TestKilledSessionEndsTheContextEveryTime(t *testing.T) {
	world.Each(t, func(w *world.World) {
		world.InParallel(map[bool]int{false: 20, true: 1}[w.Babelfish], func(worker int) {
			name := applock.Name("job", worker)
			db := w.Pool() // or the workers would share the connection that is killed
			for range 5 {
				assert.ErrorIs(w, applock.WithSessionLock(db, name, func(ctx context.Context) error {
					w.Kill(w, holderOf(w, name))
					<-ctx.Done()
					assert.ErrorIs(w, context.Cause(ctx), applock.ErrLockLost)
					return nil
				}, applock.Heartbeat(500*time.Millisecond)), applock.ErrLockLost)
			}
		})
	}, world.Servers...)
}

func TestLossBetweenHeartbeatsShowsAtTheRelease(t *testing.T) {
	world.Each(t, func(w *world.World) {
		err := applock.WithSessionLock(w.DB, "job", func(context.Context) error {
			w.Kill(w, holderOf(w, "job"))
			w.AwaitFree("job")
			return world.ErrBoom
		}, applock.Heartbeat(time.Hour))
		assert.ErrorIs(w, err, applock.ErrLockLost)
		assert.ErrorIs(w, err, world.ErrBoom)
	}, world.Servers...)
}

func TestSilentPartitionEndsTheContext(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		assert.ErrorIs(w, applock.WithSessionLock(w.DB, "job", func(ctx context.Context) error {
			defer proxy.Stall()()
			<-ctx.Done()
			return nil
		}, applock.Heartbeat(world.Brief)), applock.ErrLockLost)
		w.AwaitFree("job")
	}, world.Servers...)
}

func TestSessionHoldersLeaveAConnectionForTheirWork(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		world.SQLDB(w, w.DB).SetMaxOpenConns(2)
		world.InParallel(50, func(worker int) {
			assert.NoError(w, applock.WithSessionLock(w.DB, applock.Name("job", worker), func(ctx context.Context) error {
				return applock.WithAppLock(w.DB.WithContext(ctx), "counter", world.Increment)
			}))
		})
		assert.Equal(w, 50, w.Total())
	}, world.Servers...)
}

func TestSessionLockThroughPgBouncer(t *testing.T) {
	t.Parallel()
	w := world.New(t, testdb.New(t, testdb.Postgres).Bounced(t))
	// PgBouncer hands out the session that was used last, which would be the holder's.
	require.NoError(t, applock.WithSessionLock(w.DB, "job", func(context.Context) error {
		for range 5 {
			assert.ErrorIs(t, applock.WithSessionLock(w.Rival, "job", world.Idle, world.NoWait), applock.ErrTimeout)
			assert.True(t, w.Busy("job"))
		}
		return nil
	}))
	infos, err := applock.Inspect(w.Rival, "job")
	require.NoError(t, err)
	assert.Empty(t, infos, "nothing is stranded")
}

func TestSessionLockHoldsNoSnapshotOnPostgres(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		assert.NoError(w, applock.WithSessionLock(w.DB, "migration", func(ctx context.Context) error {
			return w.DB.Session(&gorm.Session{Context: ctx}).Exec("CREATE INDEX CONCURRENTLY ON counters (total)").Error
		}))
	}, testdb.Postgres)
}

func TestWaiterLeavesTheSessionHoldersWorkItsConnection(t *testing.T) {
	world.Each(t, func(w *world.World) {
		world.SQLDB(w, w.DB).SetMaxOpenConns(2)
		var waiter <-chan error
		require.NoError(w, applock.WithSessionLock(w.DB, "job", func(ctx context.Context) error {
			waiter = world.Start(func() error { return applock.WithAppLock(w.DB, "job", world.Nothing) })
			w.AwaitWaiters(w.DB, "job", 1)
			return applock.WithAppLock(w.DB.WithContext(ctx), "work", world.Nothing)
		}))
		assert.NoError(w, <-waiter)
	}, world.Servers...)
}

func TestSessionLockOutlastsPostgresIdleLimit(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.DSN += "&idle_in_transaction_session_timeout=100"
		w, proxy := w.BehindProxy()
		assert.NoError(w, applock.WithSessionLock(w.DB, "job", func(ctx context.Context) error {
			before := proxy.RoundTrips()
			w.Await("a heartbeat", func() bool { return ctx.Err() != nil || proxy.RoundTrips() > before })
			return nil
		}, applock.Heartbeat(time.Second)))
	}, testdb.Postgres)
}

func TestOneNameInTwoDatabasesIsNoDeadlock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has one lock space for all databases")
		elsewhere := world.New(w.T, testdb.New(w, w.Engine))
		db := elsewhere.DB.WithContext(w.LockSession(w.DB, "job").Context())
		assert.NoError(w, applock.WithAppLock(db, "job", world.Nothing))
		assert.NoError(w, applock.WithSessionLock(db, "job", world.Idle))
	}, world.Servers...)
}
