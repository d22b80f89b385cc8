package core_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"regexp"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestUnansweredCommitIsUnknown(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		w, proxy := w.BehindProxy()
		for want, reachesServer := range []bool{false, true} {
			proxy.CutAtCommit(reachesServer)
			assert.ErrorIs(w, applock.WithAppLock(w.DB, "a", world.Increment, applock.Retry(3)), applock.ErrCommitUnknown)
			w.AwaitFree("a")
			assert.Equal(w, want, w.Total())
		}
	}, world.Servers...)
}

func TestCommitThatIsAnsweredAfterCancellationCounts(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		w, proxy := w.BehindProxy()
		ctx, cancel := context.WithCancel(w.Context())
		stalled, resume := proxy.StallAtCommit()
		done := world.Start(func() error { return applock.WithAppLock(w.DB.WithContext(ctx), "a", world.Increment) })
		<-stalled
		cancel()
		resume()
		assert.NoError(w, <-done)
		assert.Equal(w, 1, w.Total())
	}, world.Servers...)
}

func TestKilledSessionCommitsNothing(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		assert.Error(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			require.NoError(w, world.Increment(tx))
			w.Kill(w, w.SessionID(w, tx.Statement.ConnPool))
			w.AwaitFree("a")
			_ = world.Increment(tx)
			return nil
		}))
		assert.Zero(w, w.Total())
		assert.NoError(w, applock.WithAppLock(w.DB, "a", world.Increment), "the dead connection was not pooled")
	}, world.Servers...)
}

func TestPartitionEndsARequestThatDoesNotWait(t *testing.T) {
	world.Each(t, func(w *world.World) {
		// This driver hands out a used connection without talking to the server.
		w, proxy := w.BehindProxy()
		defer proxy.Stall()()
		assert.ErrorIs(w, applock.WithAppLock(w.DB, "a", w.MustNotRun, world.NoWait), applock.ErrTimeout)
	}, testdb.MySQL)
}

func TestPartitionEndsEveryStep(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		resume := proxy.Stall()
		assert.ErrorIs(w, applock.WithAppLock(w.DB, "a", w.MustNotRun, applock.Timeout(world.Brief)), applock.ErrTimeout, "before the grant")
		resume()

		require.NoError(w, w.DB.Exec("SELECT 1").Error) // so that the pool has a connection
		resume = proxy.Stall()
		assert.ErrorIs(w, w.DB.Scopes(applock.Lock("a", applock.Timeout(world.Brief))).Where("amount = 1").Delete(&world.Line{}).Error, applock.ErrTimeout, "at a look-up")
		resume()

		tx := w.Begin(w.DB)
		resume = proxy.Stall()
		err := applock.Acquire(tx, []string{"a"}, applock.Timeout(world.Brief))
		resume()
		assert.ErrorContains(w, err, "rolled back", "in a caller's transaction")
		assert.NotErrorIs(w, err, applock.ErrTimeout)

		assert.Same(w, world.ErrBoom, applock.WithAppLock(w.DB, "a", func(*gorm.DB) error {
			resume = proxy.Stall()
			return world.ErrBoom
		}), "at the rollback")
		resume()
		w.AwaitFree("a")
	}, world.Servers...)
}

func TestPartitionEndsALogin(t *testing.T) {
	check := func(w *world.World) {
		w, proxy := w.BehindProxy()
		world.SQLDB(w, w.DB).SetMaxIdleConns(0)
		resume := proxy.Stall()
		defer resume()
		assert.ErrorIs(w, applock.WithAppLock(w.DB, "a", w.MustNotRun, applock.Timeout(world.Brief)), applock.ErrTimeout)
		ctx, cancel := context.WithTimeout(w.Context(), world.Brief)
		defer cancel()
		_, err := applock.LockSession(w.DB.WithContext(ctx), "a")
		assert.ErrorIs(w, err, context.DeadlineExceeded)

		resume()
		w.Await("the end of the logins that were given up", func() bool { return world.SQLDB(w, w.DB).Stats().OpenConnections == 0 })
	}
	t.Run("scripted", func(t *testing.T) {
		w, _ := world.Scripted(t, nil)
		check(w)
	})
	world.Each(t, check, world.Servers...)
}

// staleOnce is a connector whose first connection turns out to be dead at BEGIN.
type staleOnce struct {
	driver.Connector
	served atomic.Bool
}

func (s *staleOnce) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := s.Connector.Connect(ctx)
	if err != nil || s.served.Swap(true) {
		return conn, err
	}
	return stale{conn}, nil
}

type stale struct{ driver.Conn }

func (stale) BeginTx(context.Context, driver.TxOptions) (driver.Tx, error) {
	return nil, driver.ErrBadConn
}

func TestConnectionThatDiedInThePoolIsSkipped(t *testing.T) {
	world.Each(t, func(w *world.World) {
		config, err := pgx.ParseConfig(w.DSN)
		require.NoError(w, err)
		pool := sql.OpenDB(&staleOnce{Connector: stdlib.GetConnector(*config)})
		defer func() { _ = pool.Close() }()
		db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}))
		require.NoError(w, err)
		require.NoError(w, db.Use(applock.New()))
		assert.NoError(w, applock.WithAppLock(db, "a", world.Nothing))
	}, testdb.Postgres)
}

func TestRetryRecoversFromARowDeadlock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, w.DB.Create(&world.Counter{ID: 2}).Error)
		var holding sync.WaitGroup
		holding.Add(2)
		world.InParallel(2, func(i int) {
			meet := sync.OnceFunc(func() {
				holding.Done()
				holding.Wait()
			})
			const bump = "UPDATE counters SET total = total + 1 WHERE id = ?"
			assert.NoError(w, applock.WithAppLock(w.DB, applock.Name("worker", i), func(tx *gorm.DB) error {
				err := tx.Exec(bump, 1+i).Error
				if meet(); err != nil {
					return err
				}
				return tx.Exec(bump, 2-i).Error
			}, applock.Retry(20)))
		})
		assert.Equal(w, 2, w.Total())
	}, world.Servers...)
}

func TestFnThatCommitsIsAnErrorAndNotRetried(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		for _, result := range []error{nil, applock.ErrDeadlock} {
			assert.Error(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
				require.NoError(w, world.Increment(tx))
				tx.Session(&gorm.Session{}).Commit()
				return result
			}, applock.Retry(3)))
			assert.False(w, w.Busy("a"))
		}
		assert.Equal(w, 2, w.Total())
	})
}

func TestDefaultTransactionTimeoutIsTheBudget(t *testing.T) {
	world.Each(t, func(w *world.World) {
		db := w.Configured(&gorm.Config{DefaultTransactionTimeout: 500 * time.Millisecond})
		assert.ErrorIs(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
			<-tx.Statement.Context.Done()
			assert.True(w, w.Busy("a"))
			return nil
		}), context.DeadlineExceeded)

		write := lockedWrites(w)[0]
		assert.ErrorIs(w, write(db.WithContext(world.WithHook(w.Context(), func(_ string, tx *gorm.DB) error {
			<-tx.Statement.Context.Done()
			return nil
		}))), context.DeadlineExceeded)
	})
}

type panicky applock.EventKind

func (p panicky) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventKind(p) {
		panic(world.ErrBoom)
	}
}

func TestPanickingObserverLeavesNothing(t *testing.T) {
	world.Each(t, func(w *world.World) {
		for _, kind := range []applock.EventKind{applock.EventWait, applock.EventResult, applock.EventHold, applock.EventEnd} {
			assert.PanicsWithValue(w, world.ErrBoom, func() { _ = applock.WithAppLock(w.DB, "a", world.Nothing, applock.Observe(panicky(kind))) })
			assert.NoError(w, applock.WithAppLock(w.DB, "a", world.Nothing, world.NoWait))
			assert.False(w, w.Busy("a"))
		}
	})
}

func TestPanickingLoggerLeavesNothing(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, applock.WithAppLock(w.DB, "a", world.Nothing)) // so that the first lock statement is the one that locks
		calls := []func(*gorm.DB){
			func(db *gorm.DB) { _ = applock.WithAppLock(db, "a", w.MustNotRun) },
			func(db *gorm.DB) { db.Scopes(applock.Lock("a")).Exec("SELECT 1") },
			func(db *gorm.DB) {
				_ = db.Transaction(func(tx *gorm.DB) error { return applock.Acquire(tx, []string{"a"}) })
			},
		}
		if w.Engine != testdb.SQLite {
			calls = append(calls, func(db *gorm.DB) { _ = applock.WithSessionLock(db, "a", world.Idle) })
		}
		for i, call := range calls {
			log := &world.PanicsOn{Interface: logger.Discard, Statement: regexp.MustCompile("sp_getapplock|pg_try_advisory|GET_LOCK|PRAGMA")}
			assert.PanicsWithValue(w, world.ErrBoom, func() { call(w.DB.Session(&gorm.Session{Logger: log})) }, i)
			assert.Zero(w, world.SQLDB(w, w.DB).Stats().InUse, i)
			w.AwaitFree("a")
		}
	})
}

func TestServersLimitOnStatementsIsATimeout(t *testing.T) {
	world.Each(t, func(w *world.World) {
		switch {
		case w.Engine == testdb.Postgres:
			w.DSN += "&statement_timeout=200"
		case w.MariaDB:
			w.DSN += "&max_statement_time=0.2"
		default:
			w.DSN += "&max_execution_time=200"
		}
		db, release := w.Pool(), w.Hold(w.Rival, "b")
		assert.ErrorIs(w, applock.WithAppLock(db, "b", w.MustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, applock.WithAppLocks(db, []string{"a", "b"}, w.MustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, applock.WithAppLock(db, "b", w.MustNotRun, world.RepeatableRead), applock.ErrTimeout)
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
			assert.ErrorIs(w, applock.Acquire(tx, []string{"a", "b"}), applock.ErrTimeout)
			assert.False(w, w.Busy("a"))
			return tx.Exec("SELECT 1").Error
		}))

		var events world.Recorder
		done := world.Start(func() error {
			return applock.WithAppLock(db, "b", world.Nothing, applock.Retry(100), applock.Observe(&events))
		})
		w.Await("a retry", func() bool { return len(events.Of(applock.EventRetry)) > 0 })
		release()
		assert.NoError(w, <-done)
	}, testdb.Postgres, testdb.MySQL)
}

func TestOperatorsCancelIsNoTimeout(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Hold(w.Rival, "b")
		for _, names := range [][]string{{"b"}, {"a", "b"}} {
			done := world.Start(func() error { return applock.WithAppLocks(w.DB, names, w.MustNotRun, applock.Retry(3)) })
			w.AwaitServerWaiters(1)
			infos, err := applock.Inspect(w.Rival, "b")
			require.NoError(w, err)
			cancel := map[testdb.Engine]string{testdb.Postgres: "SELECT pg_cancel_backend(%d)", testdb.MySQL: "KILL QUERY %d"}[w.Engine]
			require.NoError(w, w.Rival.Exec(fmt.Sprintf(cancel, infos[len(infos)-1].SessionID)).Error)
			assert.ErrorIs(w, <-done, applock.ErrCanceled)
			assert.False(w, w.Busy("a"))
		}
	}, testdb.Postgres, testdb.MySQL)
}
