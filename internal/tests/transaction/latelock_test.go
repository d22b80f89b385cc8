package transaction_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"testing"

	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// readThenLock runs fn under a lock that tx takes after it has read, and after a rival's locked increment.
func readThenLock(w *world.World, tx *gorm.DB, fn func(*gorm.DB) error, opts ...applock.Option) error {
	require.NoError(w, tx.Take(&world.Counter{}).Error)
	require.NoError(w, applock.WithAppLock(w.Rival, "counter", world.Increment))
	return applock.WithAppLock(tx, "counter", fn, opts...)
}

func TestLockAfterAReadLosesNoUpdate(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		want := 0
		for _, w.Wrap = range []func(driver.Connector) driver.Connector{nil, applock.Connector} {
			for _, config := range []*gorm.Config{{}, {PrepareStmt: true}} {
				db := w.Configured(config)
				late := func(tx *gorm.DB) error { return readThenLock(w, tx, world.Increment) }
				require.NoError(w, db.Transaction(late))
				require.NoError(w, db.Transaction(late, &sql.TxOptions{Isolation: sql.LevelRepeatableRead}))
				require.NoError(w, applock.WithAppLock(db, "a", late))
				want += 6
				require.Equal(w, want, w.Total())
			}
		}
	}, testdb.MySQL)
}

func TestEveryFormOfReadIsCurrentAfterALateLock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, w.DB.Exec("CREATE VIEW totals AS SELECT total FROM counters").Error)
		require.NoError(w, readThenLock(w, w.Begin(w.DB), func(tx *gorm.DB) error {
			counters := tx.Model(&world.Counter{}).Select("total").Session(&gorm.Session{})
			for _, query := range []*gorm.DB{
				counters, counters.Limit(1).Order("id"), tx.Table("(?) AS c", counters), tx.Table("totals"),
				tx.Raw("SELECT SUM(total) FROM counters; -- why"),
				tx.Raw("/* why */ select (SELECT total FROM counters) -- why"),
				tx.Raw("(SELECT total FROM counters) UNION SELECT total FROM counters"),
				tx.Raw("SELECT total FROM counters UNION SELECT total FROM counters ORDER BY 1 LIMIT 1"),
				tx.Raw("WITH c AS (SELECT total FROM counters WHERE ';' <> '') SELECT total FROM c"),
				tx.Raw("WITH RECURSIVE c (n) AS (SELECT total FROM counters UNION SELECT n FROM c) SELECT n FROM c"),
				tx.Raw("SELECT (SELECT total FROM counters) FROM counters FOR UPDATE"),
			} {
				var totals []int
				require.NoError(w, query.Session(&gorm.Session{}).Scan(&totals).Error)
				assert.Equal(w, []int{1}, totals, query.Statement.SQL.String())
			}
			var total int
			require.NoError(w, counters.Row().Scan(&total))
			assert.Equal(w, 1, total)
			c, err := gorm.G[world.Counter](tx).First(w.Context())
			assert.Equal(w, 1, c.Total)
			assert.True(w, tx.Migrator().HasTable(&c))
			return err
		}))
	}, testdb.MySQL)
}

func TestHookReadsWhatTheLastHolderOfAModelsNameCommitted(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, w.Rival.Migrator().CreateTable(&hookedRow{}))
		require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, tx.Take(&world.Counter{}).Error)
			require.NoError(w, world.Increment(w.Rival))
			return tx.Create(&lockedHookedRow{ID: 1, Hook: world.Increment}).Error
		}))
		assert.Equal(w, 2, w.Total())
	}, testdb.MySQL)
}

func TestReadsLockNoRowsUnlessTheSnapshotMayBeOld(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		read := func(tx *gorm.DB) error { return tx.Take(&world.Counter{}).Error }
		readLocksRow := func(tx *gorm.DB) bool {
			defer tx.Rollback()
			require.NoError(w, read(tx))
			return w.Rival.Exec("SELECT * FROM counters FOR UPDATE NOWAIT").Error != nil
		}
		late := func(tx *gorm.DB, opts ...applock.Option) *gorm.DB {
			require.NoError(w, readThenLock(w, tx, world.Nothing, opts...))
			return tx
		}
		assert.True(w, readLocksRow(late(w.Begin(w.DB))))
		assert.False(w, readLocksRow(late(w.Begin(w.DB), applock.AllowStaleSnapshot())))
		assert.False(w, readLocksRow(late(w.Begin(w.DB, &sql.TxOptions{Isolation: sql.LevelReadCommitted}))))

		tx := w.Begin(w.DB)
		require.NoError(w, tx.Create(&world.Counter{ID: 2}).Error)
		require.NoError(w, tx.Delete(&world.Counter{ID: 2}).Error)
		require.NoError(w, applock.WithAppLock(tx, "a", read))
		require.NoError(w, applock.WithAppLock(tx, "a", read), "the name is not new")
		var locked int
		require.NoError(w, w.Rival.Raw("SELECT COUNT(*) FROM counters WHERE id = 1 FOR UPDATE NOWAIT").Scan(&locked).Error, "it locked before it read")
		tx.Rollback()

		db := w.Pool()
		world.SQLDB(w, db).SetMaxOpenConns(1)
		require.NoError(w, db.Exec("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED").Error)
		assert.False(w, readLocksRow(late(w.Begin(db))))
	}, testdb.MySQL)
}

func TestReadThatCannotBeMadeCurrentGetsOneWarning(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, w.DB.Exec("CREATE PROCEDURE total() SELECT total INTO @total FROM counters").Error)
		require.NoError(w, w.DB.Exec("CREATE VIEW sums AS SELECT SUM(total) AS total FROM counters").Error)
		require.NoError(w, w.DB.Exec("CREATE FUNCTION highest() RETURNS int READS SQL DATA RETURN (SELECT MAX(total) FROM counters)").Error)
		require.NoError(w, w.DB.Exec("CREATE VIEW top AS SELECT id FROM counters c WHERE NOT EXISTS (SELECT 1 FROM sums WHERE total > c.total)").Error)
		statements := []string{"CALL total()", "SELECT * FROM `sums`", "SELECT id FROM top", "SELECT Highest()"}
		if w.MariaDB {
			statements = append(statements, "SET STATEMENT max_statement_time = 9 FOR SELECT total FROM counters")
		}
		for _, statement := range statements {
			db, log := w.Logged()
			read := func(tx *gorm.DB) error { return tx.Raw(statement).Scan(new(int)).Error }
			require.NoError(w, applock.WithAppLock(db, "counter", read))
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return readThenLock(w, tx, world.Increment) }))
			assert.Empty(w, log.Lines(""))
			for range 2 {
				require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return readThenLock(w, tx, read) }))
			}
			assert.Len(w, log.Lines("read committed"), 1, statement)
		}
	}, testdb.MySQL)
}

func TestLateLockUnderSnapshotIsolationIsStale(t *testing.T) {
	world.Each(t, func(w *world.World) {
		if !w.MariaDB {
			w.Skip("only MariaDB has the setting")
		}
		w.CreateCounter()
		w.DSN += "&innodb_snapshot_isolation=ON"
		err := w.Pool().Transaction(func(tx *gorm.DB) error { return readThenLock(w, tx, world.Increment) })
		assert.ErrorIs(w, err, applock.ErrStaleSnapshot)
		assert.Equal(w, 1, w.Total())
	}, testdb.MySQL)
}

func TestAfterCommitInTheHooksOfACreateThatGORMSplits(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.Rival.Migrator().CreateTable(&hookedRow{}))
		db, ran := w.Configured(&gorm.Config{CreateBatchSize: 100}), 0
		rows := make([]hookedRow, 101)
		for i := range rows {
			rows[i] = hookedRow{ID: i + 1, Hook: func(tx *gorm.DB) error { return applock.AfterCommit(tx, func() { ran++ }) }}
		}
		rows[100].ID = 1
		require.Error(w, db.Create(&rows).Error)
		require.Zero(w, ran)
		rows[100].ID = 101
		require.NoError(w, db.Create(&rows).Error, "if GORM has renamed CreateInBatches, gormx.BeginsBatches must follow")
		assert.Equal(w, 101, ran)
		if w.Engine != testdb.MySQL {
			assert.IsType(w, &sql.Tx{}, w.Begin(db).Statement.ConnPool, "a caller's own transaction stays as it is")
		}
	})
}

// tracingConn is a wrapper like otelsql's.
type tracingConn struct{ driver.Conn }

type rawConn struct{ inner driver.Conn }

func (c *rawConn) Raw() driver.Conn { return c.inner }

func TestDriverConnLooksInsideOtherWrappers(t *testing.T) {
	world.EachWithConnector(t, func(w *world.World) {
		conn, err := world.SQLDB(w, w.DB).Conn(w.Context())
		require.NoError(w, err)
		defer func() { _ = conn.Close() }()
		require.NoError(w, conn.Raw(func(raw any) error {
			ours := raw.(driver.Conn)
			for _, outer := range []any{tracingConn{ours}, &tracingConn{ours}, &rawConn{ours}, &rawConn{tracingConn{ours}}} {
				assert.IsType(w, &stdlib.Conn{}, applock.DriverConn(outer), "%T", outer)
			}
			return nil
		}))
	}, testdb.Postgres)
}

type panicsAtEnd struct{}

func (panicsAtEnd) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventEnd {
		panic(world.ErrBoom)
	}
}

func TestPanicAtAnEndThatNoCallerSeesIsLogged(t *testing.T) {
	world.Each(t, func(w *world.World) {
		db, log := w.Logged(applock.Observe(panicsAtEnd{}))
		ctx, cancel := context.WithCancel(w.Context())
		require.NoError(w, applock.Acquire(db.WithContext(ctx).Begin(), []string{"a"}))
		cancel()
		w.Await("the log line", func() bool { return len(log.Lines("boom")) == 1 })
		w.AwaitFree("a")
	})
}
