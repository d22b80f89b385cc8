package transaction_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// eachBatch runs test on MySQL with each way to send several statements in one message.
func eachBatch(t *testing.T, test func(*world.World)) {
	t.Parallel()
	for name, dsn := range map[string]string{"compound": "&multiStatements=false", "list": "&multiStatements=true"} {
		t.Run(name, func(t *testing.T) {
			world.EachWithConnector(t, func(w *world.World) {
				w.SkipWithTable("sends BEGIN by itself")
				if name == "compound" && !w.MariaDB {
					w.Skip("only MariaDB has compound statements")
				}
				w.CreateCounter()
				w.DSN += dsn
				test(w)
			}, testdb.MySQL)
		})
	}
}

func failAfterIncrement(tx *gorm.DB) error {
	if err := world.Increment(tx); err != nil {
		return err
	}
	return world.ErrBoom
}

func TestBatchedTransactionCostsNoRoundTripAndKeepsItsConnection(t *testing.T) {
	eachBatch(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		session := func() (id int64) {
			require.NoError(w, w.DB.Raw("SELECT CONNECTION_ID()").Scan(&id).Error)
			return id
		}
		first := session()
		unlocked := world.RoundTrips(w, proxy, func() error { return w.DB.Transaction(world.Increment) })
		for _, level := range []sql.IsolationLevel{sql.LevelDefault, sql.LevelReadCommitted} {
			before := w.Total()
			assert.Equal(w, unlocked, world.RoundTrips(w, proxy, func() error {
				assert.ErrorIs(w, applock.WithAppLock(w.DB, "a", failAfterIncrement, applock.Isolation(level)), world.ErrBoom)
				return nil
			}), "rollback")
			assert.Equal(w, before, w.Total())
			assert.Equal(w, unlocked, world.RoundTrips(w, proxy, func() error {
				return applock.WithAppLock(w.DB, "a", world.Increment, applock.Isolation(level))
			}), "commit")
			assert.Greater(w, w.Total(), before)
			assert.False(w, w.Busy("a"))
		}
		assert.Equal(w, unlocked, world.RoundTrips(w, proxy, func() error {
			return applock.WithAppLock(w.DB, "a", world.Increment, applock.Slots(2))
		}), "a slot")
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error { return applock.Acquire(tx, []string{"b"}) }))
		assert.False(w, w.Busy("b"), "a later name is released too")
		assert.Equal(w, first, session())
	})
}

func TestBatchedTransactionHasItsOwnLevelAlone(t *testing.T) {
	eachBatch(t, func(w *world.World) {
		db := w.Pool()
		world.SQLDB(w, db).SetMaxOpenConns(1)
		for _, level := range []sql.IsolationLevel{sql.LevelReadCommitted, sql.LevelDefault} {
			require.NoError(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
				var first, second world.Counter
				require.NoError(w, tx.Take(&first).Error)
				require.NoError(w, world.Increment(w.Rival))
				require.NoError(w, tx.Take(&second).Error)
				assert.Equal(w, level == sql.LevelReadCommitted, second.Total > first.Total, level)
				return nil
			}, applock.Isolation(level)))
		}
	})
}

func TestBatchedTransactionIsRightUnderEachSessionSetting(t *testing.T) {
	eachBatch(t, func(w *world.World) {
		const name = "it's \\'; */ \"縗\" ?; END"
		settings := []string{"completion_type=CHAIN", "completion_type='RELEASE'", "autocommit=0",
			"sql_mode=" + url.QueryEscape("'ANSI,NO_BACKSLASH_ESCAPES'"), "charset=gbk&interpolateParams=false", "charset=latin1"}
		if w.MariaDB {
			settings = append(settings, "sql_mode=ORACLE", "sql_mode=EMPTY_STRING_IS_NULL")
		}
		dsn := w.DSN
		for _, setting := range settings {
			w.DSN = dsn + "&" + setting
			db, before := w.Pool(applock.Announce(), world.NoWait), w.Total()
			release := w.Hold(w.Rival, name)
			assert.ErrorIs(w, applock.WithAppLock(db, name, w.MustNotRun), applock.ErrTimeout, setting)
			release()
			assert.NoError(w, applock.WithAppLock(db, name, func(tx *gorm.DB) error {
				assert.True(w, w.Busy(name), setting)
				return tx.Exec("UPDATE counters SET total = total + 1").Error
			}), setting)
			assert.ErrorIs(w, applock.WithAppLock(db, name, func(tx *gorm.DB) error {
				require.NoError(w, tx.Exec("UPDATE counters SET total = total + 1").Error)
				return world.ErrBoom
			}), world.ErrBoom, setting)
			assert.Equal(w, before+1, w.Total(), setting)
			w.AwaitFree(name)
		}
	})
}

func TestBatchedCommitThatIsCutOffIsUnknown(t *testing.T) {
	eachBatch(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		for total, reachesServer := range []bool{false, true} {
			cut := proxy.CutAtCommit(reachesServer)
			require.ErrorIs(w, applock.WithAppLock(w.DB, "a", world.Increment, applock.Retry(3)), applock.ErrCommitUnknown)
			<-cut
			w.AwaitFree("a")
			assert.Equal(w, total, w.Total())
		}
	})
}

// A name's hash depends on the database, so the release that goes with COMMIT does nothing here.
func TestBatchedReleaseThatMissesLeavesNoLock(t *testing.T) {
	eachBatch(t, func(w *world.World) {
		require.NoError(w, applock.WithAppLock(w.Pool(), "a", func(tx *gorm.DB) error {
			require.NoError(w, world.Increment(tx))
			return tx.Exec("USE information_schema").Error
		}))
		w.AwaitFree("a")
		assert.Equal(w, 1, w.Total())
	})
}

func TestBatchedTransactionsLoseNoUpdate(t *testing.T) {
	eachBatch(t, func(w *world.World) {
		const each = 25
		pools := []*gorm.DB{w.Pool(), w.Pool(), w.Pool(), w.Pool()}
		world.InParallel(len(pools), func(i int) {
			for range each {
				assert.NoError(w, applock.WithAppLock(pools[i], "a", world.Increment, applock.Timeout(world.Patience)))
			}
		})
		assert.Equal(w, each*len(pools), w.Total())
	})
}

// rewriting is a wrapper that changes queries.
type rewriting struct {
	driver.Connector
	rewrite func(string) string
}

type rewritingConn struct {
	pooledConn
	rewrite func(string) string
}

func (c rewriting) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return rewritingConn{conn.(pooledConn), c.rewrite}, nil
}

func (c rewritingConn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	return c.pooledConn.QueryContext(ctx, c.rewrite(query), args)
}

// After a failover the lock statement may name a variable of the old server. MariaDB then runs none of
// a compound statement, and the plugin asks again.
func TestBeginIsSentAgainAfterItsMessageFailed(t *testing.T) {
	eachBatch(t, func(w *world.World) {
		var spoil atomic.Bool
		w.Wrap = func(c driver.Connector) driver.Connector {
			return rewriting{applock.Connector(c), func(query string) string {
				if strings.Contains(query, "GET_LOCK") && spoil.CompareAndSwap(true, false) {
					return strings.Replace(query, "@@read_only", "@@gone", 1)
				}
				return query
			}}
		}
		db := w.Pool()
		require.NoError(w, applock.WithAppLock(db, "a", world.Increment))
		for _, level := range []sql.IsolationLevel{sql.LevelDefault, sql.LevelReadCommitted} {
			spoil.Store(true)
			assert.ErrorIs(w, applock.WithAppLock(db, "a", failAfterIncrement, applock.Isolation(level)), world.ErrBoom)
			assert.False(w, spoil.Load())
			assert.Equal(w, 1, w.Total())
		}
	})
}

// This imitates a proxy that sends a read elsewhere, as it has not seen the transaction begin.
func TestBeginGoesAloneWhereReadsWouldLeaveTheTransaction(t *testing.T) {
	eachBatch(t, func(w *world.World) {
		w.Wrap = func(c driver.Connector) driver.Connector {
			return rewriting{applock.Connector(c), func(query string) string {
				if strings.HasPrefix(query, "SELECT CONCAT(") {
					return "SELECT 'a replica'"
				}
				return query
			}}
		}
		w, proxy := w.BehindProxy()
		unlocked := world.RoundTrips(w, proxy, func() error { return w.DB.Transaction(world.Increment) })
		assert.Equal(w, unlocked+2, world.RoundTrips(w, proxy, func() error { return applock.WithAppLock(w.DB, "a", world.Increment) }))
	})
}
