package transaction_test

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
	"gorm.io/plugin/dbresolver"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestConnectorRoundTrips(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		w.CreateCounter()
		w.CreateModels()
		w, proxy := w.BehindProxy()
		count := func(run func() error) int64 { return world.RoundTrips(w, proxy, run) }
		extra := map[testdb.Engine]int64{testdb.SQLServer: 1}[w.Engine]
		joined := map[testdb.Engine]int64{testdb.MySQL: 1}[w.Engine] + 1
		if w.Engine == testdb.MySQL && w.Table { // BEGIN goes alone, and a row needs no release
			extra, joined = 1, 1
		} else if w.IsMySQLItself() {
			extra = 2
		}
		unlocked := count(func() error { return w.DB.Transaction(world.Increment) })
		options := [][]applock.Option{nil, {applock.Announce()}, {applock.Shared}}
		if w.Engine == testdb.Postgres {
			options = append(options, []applock.Option{world.RepeatableRead})
		}
		for _, n := range []int{1, 2, 1000} {
			for i, opts := range options {
				assert.Equal(w, unlocked+extra, count(func() error { return applock.WithAppLocks(w.DB, world.Numbered(n), world.Increment, opts...) }), "%d names, options %d", n, i)
			}
		}
		assert.Equal(w, 3+extra, count(func() error { return w.DB.Model(world.InvoiceNo(1)).Update("status", "a").Error }), "BEGIN, UPDATE, COMMIT")
		assert.Equal(w, unlocked+joined, count(func() error {
			return w.DB.Transaction(func(tx *gorm.DB) error {
				require.NoError(w, applock.Acquire(tx, []string{"a"}))
				return world.Increment(tx)
			})
		}))
	}, world.Servers...)
}

func TestConnectorLeavesTheDriverInSight(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Wrap = nil
		plain := w.Open(w)
		w.Wrap = func(c driver.Connector) driver.Connector { return applock.Connector(applock.Connector(c)) }
		wrapped := w.Pool()
		assert.IsType(w, world.SQLDB(w, plain).Driver(), world.SQLDB(w, wrapped).Driver())
		assert.IsType(w, plain.ConnPool, wrapped.ConnPool)
		tx := w.Begin(wrapped)
		assert.IsType(w, &sql.Tx{}, tx.Statement.ConnPool)
		require.NoError(w, tx.Rollback().Error)

		types := func(db *gorm.DB) (raw, own reflect.Type) {
			conn, err := world.SQLDB(w, db).Conn(w.Context())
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
	world.EachWithConnector(t, func(w *world.World) {
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		require.NoError(w, w.DB.Exec("CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)").Error)
		err := applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			require.NoError(w, tx.Exec("INSERT INTO late VALUES (1)").Error)
			require.Error(w, tx.Exec("SELECT 1 / 0").Error)
			return nil
		})
		assert.ErrorIs(w, err, pgx.ErrTxCommitRollback)
		assert.NotErrorIs(w, err, applock.ErrCommitUnknown)
		err = applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error { return tx.Exec("INSERT INTO late VALUES (2), (2)").Error })
		assert.ErrorContains(w, err, "23505")
		assert.NotErrorIs(w, err, applock.ErrCommitUnknown)
		assert.Zero(w, rowsIn(w, "late"))
		assert.False(w, w.Busy("a"))
	}, testdb.Postgres)
}

// tenantConnector is another team's wrapper, whose BeginTx sends a statement.
type tenantConnector struct {
	driver.Connector
	statement string
	args      []driver.NamedValue
	// prepare has each connection prepare the statement once.
	prepare bool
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
	of       tenantConnector
	prepared driver.Stmt
}

func (c tenantConnector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	wrapped := tenantConn{fullConn: conn.(fullConn), of: c}
	if c.prepare {
		wrapped.prepared, err = wrapped.PrepareContext(ctx, c.statement)
	}
	return wrapped, err
}

func (c tenantConn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	tx, err := c.fullConn.BeginTx(ctx, opts)
	if err == nil && c.prepared != nil {
		_, err = c.prepared.(driver.StmtExecContext).ExecContext(ctx, c.of.args)
	} else if err == nil {
		_, err = c.ExecContext(ctx, c.of.statement, c.of.args)
	}
	return tx, err
}

func TestConnectorKeepsWhatOtherWrappersDoAtBegin(t *testing.T) {
	world.Each(t, func(w *world.World) {
		for _, tenant := range []tenantConnector{
			{statement: "SET LOCAL app.tenant = 'acme'"},
			{statement: "SET LOCAL app.tenant = 'acme'", prepare: true},
			{statement: "SELECT set_config('app.tenant', $1, true)", args: []driver.NamedValue{{Ordinal: 1, Value: "acme"}}},
		} {
			around := func(c driver.Connector) driver.Connector {
				return tenantConnector{c, tenant.statement, tenant.args, tenant.prepare}
			}
			for _, w.Wrap = range []func(driver.Connector) driver.Connector{
				func(c driver.Connector) driver.Connector { return applock.Connector(around(c)) },
				func(c driver.Connector) driver.Connector { return around(applock.Connector(c)) },
			} {
				require.NoError(w, applock.WithAppLock(w.Pool(), "a", func(tx *gorm.DB) error {
					var got string
					err := tx.Raw("SELECT current_setting('app.tenant')").Scan(&got).Error
					assert.Equal(w, "acme", got)
					assert.True(w, w.Busy("a"))
					return err
				}))
			}
		}
	}, testdb.Postgres)
}

func TestConnectorSeesTheEndOfACallersTransaction(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		w.CreateCounter()
		for i, config := range []*gorm.Config{{}, {PrepareStmt: true}} {
			var events world.Recorder
			db := w.Configured(config, applock.Observe(&events))
			var log commitLog
			for n, result := range []error{world.ErrBoom, nil} {
				assert.Equal(w, result, db.Transaction(func(tx *gorm.DB) error {
					log.add(w, tx, fmt.Sprint("first ", n))
					require.NoError(w, applock.WithAppLock(tx, "a", world.Increment))
					require.ErrorIs(w, tx.Transaction(func(tx *gorm.DB) error { log.add(w, tx, "dropped"); return world.ErrBoom }), world.ErrBoom)
					require.NoError(w, applock.AfterCommit(tx, func() {
						log = append(log, fmt.Sprint("total ", w.Total(), ", busy ", w.Busy("a")))
					}))
					return result
				}))
				assert.Len(w, events.Of(applock.EventEnd), n+1)
				assert.False(w, w.Busy("a"))
			}
			assert.Equal(w, commitLog{"first 1", fmt.Sprint("total ", i+1, ", busy false")}, log)
		}
	})
}

func TestConnectorFreesTheLocksOfACancelledTransaction(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		ctx, cancel := context.WithCancel(w.Context())
		tx := w.Begin(w.DB.WithContext(ctx))
		require.NoError(w, applock.Acquire(tx, []string{"a"}))
		require.NoError(w, applock.AfterCommit(tx, func() { w.Error("a function ran without a commit") }))
		cancel()
		w.AwaitFree("a")
	})
}

func TestAfterCommitThroughConnectorMayUseAPoolOfOne(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		w.CreateCounter()
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		done := make(chan error, 1)
		require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			return applock.AfterCommit(tx, func() { done <- applock.WithAppLock(w.DB, "a", world.Increment) })
		}))
		require.NoError(w, <-done)
		assert.Equal(w, 1, w.Total())
	})
}

// errorLog is a logger that keeps its errors, and panics when a lock is released.
type errorLog struct {
	logger.Interface
	lines chan string
}

func (l errorLog) Error(_ context.Context, format string, args ...any) {
	l.lines <- fmt.Sprintf(format, args...)
}

func TestPanicInsideTheDriversCommitIsLogged(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		w.CreateCounter()
		log := errorLog{panicsAt("RELEASE_LOCK"), make(chan string, 2)}
		db := w.Configured(&gorm.Config{Logger: log})
		var ran commitLog
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, applock.AfterCommit(tx, func() { panic(world.ErrBoom) }))
			ran.add(w, tx, "next")
			return applock.WithAppLock(tx, "a", world.Increment)
		}))
		require.NotEmpty(w, log.lines)
		assert.Contains(w, <-log.lines, "boom")
		assert.Equal(w, commitLog{"next"}, ran)
		assert.Equal(w, 1, w.Total())
		assert.Zero(w, world.SQLDB(w, db).Stats().InUse)
		w.AwaitFree("a")
		assert.NoError(w, db.Take(&world.Counter{}).Error)
	})
}

func TestConnectorDropsAfterCommitWhenTheServerRolledBack(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		w.CreateCounter()
		require.Error(w, w.DB.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			require.NoError(w, applock.AfterCommit(tx, func() { w.Error("a function ran without a commit") }))
			provokeRollback(w, tx)
			return nil
		}))
		assert.False(w, w.Busy("a"))
	}, testdb.SQLite, testdb.MySQL, testdb.Postgres)
}

// slowRollback is a driver that calls before ahead of each rollback.
type slowRollback struct {
	driver.Connector
	before func()
}

type pooledConn interface {
	fullConn
	driver.SessionResetter
	driver.Validator
}

type slowRollbackConn struct {
	pooledConn
	before func()
}

type slowRollbackTx struct {
	driver.Tx
	before func()
}

func (c slowRollback) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return slowRollbackConn{conn.(pooledConn), c.before}, nil
}

func (c slowRollbackConn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	tx, err := c.pooledConn.BeginTx(ctx, opts)
	return slowRollbackTx{tx, c.before}, err
}

func (t slowRollbackTx) Rollback() error {
	t.before()
	return t.Tx.Rollback()
}

// database/sql rolls back on a goroutine of its own, which the write does not wait for.
func TestConnectorFreesTheLocksOfACancelledWrite(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipWithTable("rolls back a probe of its own before the write")
		require.NoError(w, w.Rival.Migrator().CreateTable(&hookedRow{}))
		rollingBack, returned := make(chan struct{}), make(chan struct{})
		w.Wrap = func(c driver.Connector) driver.Connector {
			return applock.Connector(slowRollback{c, func() { close(rollingBack); <-returned }})
		}
		db := w.Pool()
		ctx, cancel := context.WithCancel(w.Context())
		defer cancel()
		assert.Error(w, db.WithContext(ctx).Create(&hookedRow{Hook: func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			require.NoError(w, applock.AfterCommit(tx, func() { w.Error("a function ran without a commit") }))
			cancel()
			<-rollingBack
			return nil
		}}).Error)
		close(returned)
		w.Await("the rollback", func() bool { return world.SQLDB(w, db).Stats().InUse == 0 })
		assert.False(w, w.Busy("a"))
	}, testdb.MySQL)
}

// otherTx is another plugin's wrapper around a transaction.
type otherTx struct {
	gorm.Tx
	db *sql.DB
}

func (t *otherTx) GetDBConn() (*sql.DB, error) { return t.db, nil }

// wrappingPool is another plugin's wrapper around a statement cache.
type wrappingPool struct{ *gorm.PreparedStmtDB }

func (p wrappingPool) BeginTx(ctx context.Context, opts *sql.TxOptions) (gorm.ConnPool, error) {
	tx, err := p.PreparedStmtDB.BeginTx(ctx, opts)
	if err != nil {
		return nil, err
	}
	return &otherTx{tx.(gorm.Tx), p.ConnPool.(*sql.DB)}, nil
}

func TestConnectorLocksThroughAnotherPluginsStatementCache(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		w.SkipWithTable("locks with several statements in one message, which PostgreSQL cannot prepare")
		db := w.Configured(&gorm.Config{PrepareStmt: true})
		world.SQLDB(w, db).SetMaxOpenConns(1)
		cache := db.ConnPool.(*gorm.PreparedStmtDB)
		db.Statement.ConnPool = wrappingPool{cache}
		for _, name := range []string{"a", "a", "a", "b"} {
			require.NoError(w, applock.WithAppLock(db, name, func(*gorm.DB) error {
				assert.True(w, w.Busy(name))
				return nil
			}, world.NoWait))
		}
		assert.Len(w, cache.Stmts.Keys(), 1, "each name has a statement of its own")
	}, testdb.Postgres)
}

func TestConnectorSeesTheEndThroughEveryWrapperOfATransaction(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		var log commitLog
		require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
			wrapped := tx.WithContext(w.Context())
			wrapped.Statement.ConnPool = &otherTx{tx.Statement.ConnPool.(gorm.Tx), world.SQLDB(w, w.DB)}
			for name, tx := range map[string]*gorm.DB{"a": tx, "b": wrapped} {
				require.NoError(w, applock.Acquire(tx, []string{name}))
				log.add(w, tx, name)
			}
			return nil
		}))
		assert.ElementsMatch(w, commitLog{"a", "b"}, log)
		assert.False(w, w.Busy("a"))
		assert.False(w, w.Busy("b"))
	}, testdb.Postgres, testdb.MySQL)
}

func TestRollbackByAPreparedStatementPastGORMIsSeen(t *testing.T) {
	world.Each(t, func(w *world.World) {
		if !w.MariaDB {
			w.Skip("only MariaDB has compound statements")
		}
		w.DSN += "&interpolateParams=false"
		require.NoError(w, w.DB.Exec("CREATE PROCEDURE deadlock(n int) BEGIN ROLLBACK; SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213; END").Error)
		for _, w.Wrap = range []func(driver.Connector) driver.Connector{nil, applock.Connector} {
			tx := w.Begin(w.Pool())
			_, err := tx.Statement.ConnPool.ExecContext(w.Context(), "CALL deadlock(?)", 1)
			require.ErrorContains(w, err, "1213")
			assert.ErrorContains(w, applock.Acquire(tx, []string{"a"}), "the server has ended the transaction")
			tx.Rollback()
		}
	}, testdb.MySQL)
}

func TestConnectorSeesTheEndOnAPinnedConnectionAndOnASource(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		resolved := w.Open(w)
		require.NoError(w, resolved.Use(dbresolver.Register(dbresolver.Config{Sources: []gorm.Dialector{w.Dialector()}})))
		locktest.Use(w.T, w.Database, resolved)
		source := resolved.Clauses(dbresolver.Write).Session(&gorm.Session{})
		defer func() { _ = world.SQLDB(w, source).Close() }()
		require.NotSame(w, world.SQLDB(w, resolved), world.SQLDB(w, source))

		var log commitLog
		run := func(db *gorm.DB) error {
			defer func() { assert.False(w, w.Busy("a")) }()
			return db.Transaction(func(tx *gorm.DB) error {
				log.add(w, tx, "ran")
				require.NoError(w, applock.Acquire(tx, []string{"a"}))
				assert.True(w, w.Busy("a"))
				return nil
			})
		}
		require.NoError(w, w.DB.Connection(run))
		require.NoError(w, run(source))
		assert.Len(w, log, 2)
	}, testdb.Postgres, testdb.MySQL)
}
