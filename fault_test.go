package applock_test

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
)

func TestUnansweredCommitIsUnknown(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		w, proxy := w.proxied()
		for want, reachesServer := range []bool{false, true} {
			proxy.CutAtCommit(reachesServer)
			assert.ErrorIs(w, applock.WithAppLock(w.db, "a", increment, applock.Retry(3)), applock.ErrCommitUnknown)
			w.awaitFree("a")
			assert.Equal(w, want, w.total())
		}
	}, servers...)
}

func TestCommitThatIsAnsweredAfterCancellationCounts(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		w, proxy := w.proxied()
		ctx, cancel := context.WithCancel(w.Context())
		stalled, resume := proxy.StallAtCommit()
		done := start(func() error { return applock.WithAppLock(w.db.WithContext(ctx), "a", increment) })
		<-stalled
		cancel()
		resume()
		assert.NoError(w, <-done)
		assert.Equal(w, 1, w.total())
	}, servers...)
}

func TestKilledSessionCommitsNothing(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		assert.Error(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			require.NoError(w, increment(tx))
			w.Kill(w, w.SessionID(w, tx.Statement.ConnPool))
			w.awaitFree("a")
			_ = increment(tx)
			return nil
		}))
		assert.Zero(w, w.total())
		assert.NoError(w, applock.WithAppLock(w.db, "a", increment), "the dead connection was not pooled")
	}, servers...)
}

func TestPartitionEndsARequestThatDoesNotWait(t *testing.T) {
	each(t, func(w *world) {
		// This driver hands out a used connection without talking to the server.
		w, proxy := w.proxied()
		defer proxy.Stall()()
		assert.ErrorIs(w, applock.WithAppLock(w.db, "a", w.mustNotRun, noWait), applock.ErrTimeout)
	}, testdb.MySQL)
}

func TestPartitionEndsEveryStep(t *testing.T) {
	each(t, func(w *world) {
		w, proxy := w.proxied()
		resume := proxy.Stall()
		assert.ErrorIs(w, applock.WithAppLock(w.db, "a", w.mustNotRun, applock.Timeout(brief)), applock.ErrTimeout, "before the grant")
		resume()

		require.NoError(w, w.db.Exec("SELECT 1").Error) // so that the pool has a connection
		resume = proxy.Stall()
		assert.ErrorIs(w, w.db.Scopes(applock.Lock("a", applock.Timeout(brief))).Where("amount = 1").Delete(&line{}).Error, applock.ErrTimeout, "at a look-up")
		resume()

		tx := w.begin(w.db)
		resume = proxy.Stall()
		err := applock.Acquire(tx, []string{"a"}, applock.Timeout(brief))
		resume()
		assert.ErrorContains(w, err, "rolled back", "in a caller's transaction")
		assert.NotErrorIs(w, err, applock.ErrTimeout)

		assert.Same(w, errBoom, applock.WithAppLock(w.db, "a", func(*gorm.DB) error {
			resume = proxy.Stall()
			return errBoom
		}), "at the rollback")
		resume()
		w.awaitFree("a")
	}, servers...)
}

func TestPartitionEndsALogin(t *testing.T) {
	check := func(w *world) {
		w, proxy := w.proxied()
		sqlDB(w, w.db).SetMaxIdleConns(0)
		resume := proxy.Stall()
		defer resume()
		assert.ErrorIs(w, applock.WithAppLock(w.db, "a", w.mustNotRun, applock.Timeout(brief)), applock.ErrTimeout)
		ctx, cancel := context.WithTimeout(w.Context(), brief)
		defer cancel()
		_, err := applock.LockSession(w.db.WithContext(ctx), "a")
		assert.ErrorIs(w, err, context.DeadlineExceeded)

		resume()
		w.await("the end of the logins that were given up", func() bool { return sqlDB(w, w.db).Stats().OpenConnections == 0 })
	}
	t.Run("scripted", func(t *testing.T) {
		w, _ := scripted(t, nil)
		check(w)
	})
	each(t, check, servers...)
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
	each(t, func(w *world) {
		config, err := pgx.ParseConfig(w.DSN)
		require.NoError(w, err)
		pool := sql.OpenDB(&staleOnce{Connector: stdlib.GetConnector(*config)})
		defer func() { _ = pool.Close() }()
		db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}))
		require.NoError(w, err)
		require.NoError(w, db.Use(applock.New()))
		assert.NoError(w, applock.WithAppLock(db, "a", nothing))
	}, testdb.Postgres)
}

func TestRetryRecoversFromARowDeadlock(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		require.NoError(w, w.db.Create(&counter{ID: 2}).Error)
		var holding sync.WaitGroup
		holding.Add(2)
		inParallel(2, func(i int) {
			meet := sync.OnceFunc(func() {
				holding.Done()
				holding.Wait()
			})
			const bump = "UPDATE counters SET total = total + 1 WHERE id = ?"
			assert.NoError(w, applock.WithAppLock(w.db, applock.Name("worker", i), func(tx *gorm.DB) error {
				err := tx.Exec(bump, 1+i).Error
				if meet(); err != nil {
					return err
				}
				return tx.Exec(bump, 2-i).Error
			}, applock.Retry(20)))
		})
		assert.Equal(w, 2, w.total())
	}, servers...)
}

func TestFnThatCommitsIsAnErrorAndNotRetried(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		for _, result := range []error{nil, applock.ErrDeadlock} {
			assert.Error(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
				require.NoError(w, increment(tx))
				tx.Session(&gorm.Session{}).Commit()
				return result
			}, applock.Retry(3)))
			assert.False(w, w.busy("a"))
		}
		assert.Equal(w, 2, w.total())
	})
}

func TestDefaultTransactionTimeoutIsTheBudget(t *testing.T) {
	each(t, func(w *world) {
		db := w.configured(&gorm.Config{DefaultTransactionTimeout: 500 * time.Millisecond})
		assert.ErrorIs(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
			<-tx.Statement.Context.Done()
			assert.True(w, w.busy("a"))
			return nil
		}), context.DeadlineExceeded)

		write := lockedWrites(w)[0]
		assert.ErrorIs(w, write(db.WithContext(withHook(w.Context(), func(_ string, tx *gorm.DB) error {
			<-tx.Statement.Context.Done()
			return nil
		}))), context.DeadlineExceeded)
	})
}

type panicky applock.EventKind

func (p panicky) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventKind(p) {
		panic(errBoom)
	}
}

func TestPanickingObserverLeavesNothing(t *testing.T) {
	each(t, func(w *world) {
		for _, kind := range []applock.EventKind{applock.EventWait, applock.EventResult, applock.EventHold, applock.EventEnd} {
			assert.PanicsWithValue(w, errBoom, func() { _ = applock.WithAppLock(w.db, "a", nothing, applock.Observe(panicky(kind))) })
			assert.NoError(w, applock.WithAppLock(w.db, "a", nothing, noWait))
			assert.False(w, w.busy("a"))
		}
	})
}

// panicsOn is a logger that panics at the first statement that matches.
type panicsOn struct {
	logger.Interface
	statement *regexp.Regexp
	fired     atomic.Bool
}

func (l *panicsOn) Trace(_ context.Context, _ time.Time, line func() (string, int64), _ error) {
	if sql, _ := line(); l.statement.MatchString(sql) && !l.fired.Swap(true) {
		panic(errBoom)
	}
}

func TestPanickingLoggerLeavesNothing(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, applock.WithAppLock(w.db, "a", nothing)) // so that the first lock statement is the one that locks
		calls := []func(*gorm.DB){
			func(db *gorm.DB) { _ = applock.WithAppLock(db, "a", w.mustNotRun) },
			func(db *gorm.DB) { db.Scopes(applock.Lock("a")).Exec("SELECT 1") },
			func(db *gorm.DB) {
				_ = db.Transaction(func(tx *gorm.DB) error { return applock.Acquire(tx, []string{"a"}) })
			},
		}
		if w.Engine != testdb.SQLite {
			calls = append(calls, func(db *gorm.DB) { _ = applock.WithSessionLock(db, "a", idle) })
		}
		for i, call := range calls {
			log := &panicsOn{Interface: logger.Discard, statement: regexp.MustCompile("sp_getapplock|pg_try_advisory|GET_LOCK|PRAGMA")}
			assert.PanicsWithValue(w, errBoom, func() { call(w.db.Session(&gorm.Session{Logger: log})) }, i)
			assert.Zero(w, sqlDB(w, w.db).Stats().InUse, i)
			w.awaitFree("a")
		}
	})
}

func TestServersLimitOnStatementsIsATimeout(t *testing.T) {
	each(t, func(w *world) {
		switch {
		case w.Engine == testdb.Postgres:
			w.DSN += "&statement_timeout=200"
		case w.MariaDB:
			w.DSN += "&max_statement_time=0.2"
		default:
			w.DSN += "&max_execution_time=200"
		}
		db, release := w.pool(), w.hold(w.rival, "b")
		assert.ErrorIs(w, applock.WithAppLock(db, "b", w.mustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, applock.WithAppLocks(db, []string{"a", "b"}, w.mustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, applock.WithAppLock(db, "b", w.mustNotRun, repeatableRead), applock.ErrTimeout)
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
			assert.ErrorIs(w, applock.Acquire(tx, []string{"a", "b"}), applock.ErrTimeout)
			assert.False(w, w.busy("a"))
			return tx.Exec("SELECT 1").Error
		}))

		var events recorder
		done := start(func() error {
			return applock.WithAppLock(db, "b", nothing, applock.Retry(100), applock.Observe(&events))
		})
		w.await("a retry", func() bool { return len(events.of(applock.EventRetry)) > 0 })
		release()
		assert.NoError(w, <-done)
	}, testdb.Postgres, testdb.MySQL)
}

func TestOperatorsCancelIsNoTimeout(t *testing.T) {
	each(t, func(w *world) {
		w.hold(w.rival, "b")
		for _, names := range [][]string{{"b"}, {"a", "b"}} {
			done := start(func() error { return applock.WithAppLocks(w.db, names, w.mustNotRun, applock.Retry(3)) })
			w.awaitServerWaiters(1)
			infos, err := applock.Inspect(w.rival, "b")
			require.NoError(w, err)
			cancel := map[testdb.Engine]string{testdb.Postgres: "SELECT pg_cancel_backend(%d)", testdb.MySQL: "KILL QUERY %d"}[w.Engine]
			require.NoError(w, w.rival.Exec(fmt.Sprintf(cancel, infos[len(infos)-1].SessionID)).Error)
			assert.ErrorIs(w, <-done, applock.ErrCanceled)
			assert.False(w, w.busy("a"))
		}
	}, testdb.Postgres, testdb.MySQL)
}
