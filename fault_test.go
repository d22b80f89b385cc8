package applock_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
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

// A statement can end the transaction on the server. What fn writes after swallowing that
// error would otherwise commit by itself, without the lock.
func TestServerRollbackUnderFnStoresNothing(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		pools := []*gorm.DB{w.db}
		if w.Engine == testdb.MySQL {
			w.DSN += "&autocommit=0"
			pools = append(pools, w.pool())
		}
		for name, provoke := range serverRollbacks(w) {
			for _, db := range pools {
				assert.Error(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
					require.Error(w, provoke(tx), name)
					tx.Create(&counter{ID: 99})
					return nil
				}), name)
				assert.ErrorIs(w, w.rival.Take(&counter{}, 99).Error, gorm.ErrRecordNotFound, name)
				assert.False(w, w.busy("a"))
			}
		}
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

func serverRollbacks(w *world) map[string]func(*gorm.DB) error {
	exec := func(sql string) func(*gorm.DB) error { return func(tx *gorm.DB) error { return tx.Exec(sql).Error } }
	switch w.Engine {
	case testdb.SQLite:
		return map[string]func(*gorm.DB) error{"OR ROLLBACK": exec("INSERT OR ROLLBACK INTO counters VALUES (1, 0)")}
	case testdb.Postgres:
		return map[string]func(*gorm.DB) error{"any error": exec("SELECT 1 / 0")}
	}
	require.NoError(w, w.rival.Create(&[]counter{{ID: 2}, {ID: 3}, {ID: 4}, {ID: 5}, {ID: 6}}).Error)
	// InnoDB rolls back the lighter of two deadlocked transactions, whichever waits first.
	deadlock := func(second func(*gorm.DB) error) func(*gorm.DB) error {
		return func(tx *gorm.DB) error {
			heavy := w.rival.Begin()
			defer heavy.Rollback()
			for id := 3; id <= 6; id++ {
				require.NoError(w, heavy.Exec("UPDATE counters SET total = total + 1 WHERE id = ?", id).Error)
			}
			require.NoError(w, tx.Exec("UPDATE counters SET total = total + 1 WHERE id = 1").Error)
			blocked := start(func() error { return heavy.Exec("UPDATE counters SET total = 1 WHERE id = 1").Error })
			defer func() { <-blocked }()
			return second(tx)
		}
	}
	return map[string]func(*gorm.DB) error{
		"Exec": deadlock(exec("UPDATE counters SET total = 1 WHERE id = 3")),
		"Scan": deadlock(func(tx *gorm.DB) error {
			return tx.Raw("SELECT id FROM counters ORDER BY id FOR UPDATE").Scan(&[]int{}).Error
		}),
	}
}

func TestHarmlessStatementErrorLetsTheRestCommit(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			require.Error(w, tx.Create(&counter{ID: 1}).Error)
			return increment(tx)
		}))
		assert.Equal(w, 1, w.total())
	}, testdb.SQLite, testdb.MySQL)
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
