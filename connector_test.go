package applock_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"reflect"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestConnectorRoundTrips(t *testing.T) {
	eachWithConnector(t, func(w *world) {
		w.createCounter()
		w.createModels()
		w, proxy := w.proxied()
		count := func(run func() error) int64 { return roundTrips(w, proxy, run) }
		extra := map[testdb.Engine]int64{testdb.Postgres: 0, testdb.SQLServer: 1, testdb.MySQL: 2}[w.Engine]
		unlocked := count(func() error { return w.db.Transaction(increment) })
		options := [][]applock.Option{nil, {applock.Announce()}, {applock.Shared}}
		if w.Engine == testdb.Postgres {
			options = append(options, []applock.Option{repeatableRead})
		}
		for _, n := range []int{1, 2, 1000} {
			for i, opts := range options {
				assert.Equal(w, unlocked+extra, count(func() error { return applock.WithAppLocks(w.db, numbered(n), increment, opts...) }), "%d names, options %d", n, i)
			}
		}
		assert.Equal(w, 3+extra, count(func() error { return w.db.Model(invoiceNo(1)).Update("status", "a").Error }), "BEGIN, UPDATE, COMMIT")
		assert.Equal(w, unlocked+max(extra, 1), count(func() error {
			return w.db.Transaction(func(tx *gorm.DB) error {
				require.NoError(w, applock.Acquire(tx, []string{"a"}))
				return increment(tx)
			})
		}))
	}, servers...)
}

func TestConnectorLeavesTheDriverInSight(t *testing.T) {
	each(t, func(w *world) {
		w.Wrap = nil
		plain := w.Open(w)
		w.Wrap = func(c driver.Connector) driver.Connector { return applock.Connector(applock.Connector(c)) }
		wrapped := w.pool()
		assert.IsType(w, sqlDB(w, plain).Driver(), sqlDB(w, wrapped).Driver())
		assert.IsType(w, plain.ConnPool, wrapped.ConnPool)
		tx := w.begin(wrapped)
		assert.IsType(w, &sql.Tx{}, tx.Statement.ConnPool)
		require.NoError(w, tx.Rollback().Error)

		types := func(db *gorm.DB) (raw, own reflect.Type) {
			conn, err := sqlDB(w, db).Conn(w.Context())
			require.NoError(w, err)
			defer func() { _ = conn.Close() }()
			require.NoError(w, conn.Raw(func(c any) error {
				raw, own = reflect.TypeOf(c), reflect.TypeOf(applock.DriverConn(c))
				return nil
			}))
			return raw, own
		}
		want, same := types(plain)
		raw, own := types(wrapped)
		assert.Equal(w, []reflect.Type{want, want}, []reflect.Type{same, own})
		assert.NotEqual(w, want, raw, "the connection was not wrapped")
		for _, optional := range []reflect.Type{reflect.TypeFor[driver.ExecerContext](), reflect.TypeFor[driver.QueryerContext](), reflect.TypeFor[driver.Validator]()} {
			assert.Equal(w, want.Implements(optional), raw.Implements(optional), optional)
		}
	})
}

func TestConnectorKeepsTheDriversErrorsOfCommit(t *testing.T) {
	eachWithConnector(t, func(w *world) {
		sqlDB(w, w.db).SetMaxOpenConns(1)
		require.NoError(w, w.db.Exec("CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)").Error)
		err := applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			require.NoError(w, tx.Exec("INSERT INTO late VALUES (1)").Error)
			require.Error(w, tx.Exec("SELECT 1 / 0").Error)
			return nil
		})
		assert.ErrorIs(w, err, pgx.ErrTxCommitRollback)
		assert.NotErrorIs(w, err, applock.ErrCommitUnknown)
		err = applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error { return tx.Exec("INSERT INTO late VALUES (2), (2)").Error })
		assert.ErrorContains(w, err, "23505")
		assert.NotErrorIs(w, err, applock.ErrCommitUnknown)
		assert.Zero(w, w.rowsIn("late"))
		assert.False(w, w.busy("a"))
	}, testdb.Postgres)
}

// tenantConnector is another team's wrapper, whose BeginTx sends a statement.
type tenantConnector struct {
	driver.Connector
	statement string
	args      []driver.NamedValue
}

type fullConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
}

type tenantConn struct {
	fullConn
	of tenantConnector
}

func (c tenantConnector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return tenantConn{conn.(fullConn), c}, nil
}

func (c tenantConn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	tx, err := c.fullConn.BeginTx(ctx, opts)
	if err == nil {
		_, err = c.ExecContext(ctx, c.of.statement, c.of.args)
	}
	return tx, err
}

func TestConnectorKeepsWhatOtherWrappersDoAtBegin(t *testing.T) {
	each(t, func(w *world) {
		for _, tenant := range []tenantConnector{
			{statement: "SET LOCAL app.tenant = 'acme'"},
			{statement: "SELECT set_config('app.tenant', $1, true)", args: []driver.NamedValue{{Ordinal: 1, Value: "acme"}}},
		} {
			around := func(c driver.Connector) driver.Connector { return tenantConnector{c, tenant.statement, tenant.args} }
			for _, w.Wrap = range []func(driver.Connector) driver.Connector{
				func(c driver.Connector) driver.Connector { return applock.Connector(around(c)) },
				func(c driver.Connector) driver.Connector { return around(applock.Connector(c)) },
			} {
				require.NoError(w, applock.WithAppLock(w.pool(), "a", func(tx *gorm.DB) error {
					var got string
					err := tx.Raw("SELECT current_setting('app.tenant')").Scan(&got).Error
					assert.Equal(w, "acme", got)
					assert.True(w, w.busy("a"))
					return err
				}))
			}
		}
	}, testdb.Postgres)
}

func TestConnectorSeesTheEndOfACallersTransaction(t *testing.T) {
	eachWithConnector(t, func(w *world) {
		w.createCounter()
		for i, config := range []*gorm.Config{{}, {PrepareStmt: true}} {
			var events recorder
			db := w.configured(config, applock.Observe(&events))
			var log commitLog
			for n, result := range []error{errBoom, nil} {
				assert.Equal(w, result, db.Transaction(func(tx *gorm.DB) error {
					log.add(w, tx, fmt.Sprint("first ", n))
					require.NoError(w, applock.WithAppLock(tx, "a", increment))
					require.ErrorIs(w, tx.Transaction(func(tx *gorm.DB) error { log.add(w, tx, "dropped"); return errBoom }), errBoom)
					require.NoError(w, applock.AfterCommit(tx, func() {
						log = append(log, fmt.Sprint("total ", w.total(), ", busy ", w.busy("a")))
					}))
					return result
				}))
				assert.Len(w, events.of(applock.EventEnd), n+1)
				assert.False(w, w.busy("a"))
			}
			assert.Equal(w, commitLog{"first 1", fmt.Sprint("total ", i+1, ", busy false")}, log)
		}
	})
}

func TestConnectorFreesTheLocksOfACancelledTransaction(t *testing.T) {
	eachWithConnector(t, func(w *world) {
		ctx, cancel := context.WithCancel(w.Context())
		tx := w.begin(w.db.WithContext(ctx))
		require.NoError(w, applock.Acquire(tx, []string{"a"}))
		require.NoError(w, applock.AfterCommit(tx, func() { w.Error("a function ran without a commit") }))
		cancel()
		w.awaitFree("a")
	})
}

func TestAfterCommitThroughConnectorMayUseAPoolOfOne(t *testing.T) {
	eachWithConnector(t, func(w *world) {
		w.createCounter()
		sqlDB(w, w.db).SetMaxOpenConns(1)
		done := make(chan error, 1)
		require.NoError(w, w.db.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			return applock.AfterCommit(tx, func() { done <- applock.WithAppLock(w.db, "a", increment) })
		}))
		require.NoError(w, <-done)
		assert.Equal(w, 1, w.total())
	})
}

// errorLog is a logger that keeps its errors, and panics when a lock is released.
type errorLog struct {
	panicsAt
	lines chan string
}

func (l errorLog) Error(_ context.Context, format string, args ...any) {
	l.lines <- fmt.Sprintf(format, args...)
}

func TestPanicInsideTheDriversCommitIsLogged(t *testing.T) {
	eachWithConnector(t, func(w *world) {
		w.createCounter()
		log := errorLog{panicsAt{logger.Discard, "RELEASE_LOCK"}, make(chan string, 2)}
		db := w.configured(&gorm.Config{Logger: log})
		var ran commitLog
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, applock.AfterCommit(tx, func() { panic(errBoom) }))
			ran.add(w, tx, "next")
			return applock.WithAppLock(tx, "a", increment)
		}))
		require.NotEmpty(w, log.lines)
		assert.Contains(w, <-log.lines, "boom")
		assert.Equal(w, commitLog{"next"}, ran)
		assert.Equal(w, 1, w.total())
		assert.Zero(w, sqlDB(w, db).Stats().InUse)
		w.awaitFree("a")
		assert.NoError(w, db.Take(&counter{}).Error)
	})
}

func TestConnectorDropsAfterCommitWhenTheServerRolledBack(t *testing.T) {
	eachWithConnector(t, func(w *world) {
		w.createCounter()
		require.Error(w, w.db.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			require.NoError(w, applock.AfterCommit(tx, func() { w.Error("a function ran without a commit") }))
			w.provokeRollback(tx)
			return nil
		}))
		assert.False(w, w.busy("a"))
	}, testdb.SQLite, testdb.MySQL, testdb.Postgres)
}
