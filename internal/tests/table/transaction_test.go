package table_test

import (
	"database/sql"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/mysql"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestAnyNumberOfNamesIsOneRoundTrip(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		plain := world.RoundTrips(w, proxy, func() error { return w.DB.Transaction(world.Nothing) })
		extra := int64(1)
		if w.IsMySQLItself() { // it has no setting for one statement
			extra = 3
		}
		for _, n := range []int{1, 16, 1000} {
			locked := world.RoundTrips(w, proxy, func() error { return applock.WithAppLocks(w.DB, world.Numbered(n), world.Nothing) })
			assert.LessOrEqual(w, locked-plain, extra, "%d names", n)
		}
	}, servers...)
}

func TestSavepointUndoesALock(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			assert.Same(w, world.ErrBoom, tx.Transaction(func(tx *gorm.DB) error {
				require.NoError(w, applock.Acquire(tx, []string{"b"}))
				return world.ErrBoom
			}))
			assert.Equal(w, []applock.Mode{applock.Exclusive, applock.NoLock}, []applock.Mode{w.Held(tx, "a"), w.Held(tx, "b")})
			require.NoError(w, applock.Acquire(tx, []string{"b"}))
			assert.True(w, w.Busy("b") && w.Held(tx, "b") == applock.Exclusive)
			return nil
		}))
	}, servers...)
}

// withoutVersion opens a pool that does not know that the server is MariaDB, and so sends MySQL's statements.
func withoutVersion(w *world.World) *gorm.DB {
	db, err := gorm.Open(mysql.New(mysql.Config{DSN: w.DSN, SkipInitializeWithVersion: true}), &gorm.Config{Logger: logger.Discard})
	require.NoError(w, err)
	w.Cleanup(func() { _ = world.SQLDB(w, db).Close() })
	require.NoError(w, db.Use(applock.New(applock.LockTable(""), applock.Timeout(world.Patience))))
	return db
}

func TestWaitsLeaveTheSettingsAsTheyWere(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		set, show := "SET lock_timeout = '7s'; SET statement_timeout = '9s'", "SELECT current_setting('lock_timeout') || current_setting('statement_timeout')"
		pools := []*gorm.DB{w.DB}
		if w.Engine == testdb.MySQL {
			set, show = "SET innodb_lock_wait_timeout = 7, max_statement_time = 9", "SELECT CONCAT(@@innodb_lock_wait_timeout, @@max_statement_time)"
			pools = append(pools, withoutVersion(w))
		}
		if w.IsMySQLItself() {
			set, show = "SET innodb_lock_wait_timeout = 7", "SELECT @@innodb_lock_wait_timeout"
		}
		for _, db := range pools {
			release, tx := w.Hold(w.Rival, "b"), w.Begin(db)
			require.NoError(w, tx.Exec(set).Error)
			settings := func() (all string) {
				require.NoError(w, tx.Raw(show).Scan(&all).Error)
				return all
			}
			before := settings()
			assert.ErrorIs(w, applock.Acquire(tx, []string{"b"}, applock.Timeout(world.Brief)), applock.ErrTimeout)
			assert.Equal(w, before, settings())
			waiter := world.Start(func() error { return applock.Acquire(tx, []string{"a", "b"}) })
			w.AwaitWaiters(db, "b", 1)
			release()
			require.NoError(w, <-waiter)
			assert.Equal(w, before, settings())
			require.NoError(w, tx.Commit().Error)

			h := w.LockSession(db, "b", quick)
			awaitRenewals(w, w.Rival, h, 1)
			require.NoError(w, h.Release())
		}
	}, servers...)
}

func TestSnapshotFromBeginLosesNoUpdate(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.CreateCounter()
		w.Wrap = world.EarlySnapshot
		// It reads past the plugin, which so cannot make the read current.
		unseen := func(tx *gorm.DB) error {
			var total int
			if err := tx.Statement.ConnPool.QueryRowContext(w.Context(), "SELECT total FROM counters").Scan(&total); err != nil {
				return err
			}
			return tx.Exec("UPDATE counters SET total = ?", total+1).Error
		}
		world.InParallel(5, func(worker int) {
			db := w.Pool(applock.Retry(20))
			if worker == 0 { // which cannot find out what the server does
				world.SQLDB(w, db).SetMaxOpenConns(1)
			}
			for range 20 {
				switch worker {
				case 3:
					assert.NoError(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error { return applock.WithAppLock(tx, "b", world.Increment) }))
				case 4:
					assert.NoError(w, db.Transaction(func(tx *gorm.DB) error { return applock.WithAppLock(tx, "a", world.Increment) }))
				default:
					assert.NoError(w, applock.WithAppLock(db, "a", unseen))
				}
			}
		})
		assert.Equal(w, 100, w.Total())
	}, testdb.MySQL)
}

// No row is left to show the waiter that its snapshot lacks the last holder's commit.
func TestPurgeHidesNoCommitFromAnOldSnapshot(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.CreateCounter()
		if w.Engine == testdb.MySQL {
			w.Wrap = world.EarlySnapshot
		}
		db, blocker := w.Pool(), w.Begin(w.Rival)
		require.NoError(w, applock.Check(db))
		w.AwaitFree("a")
		require.NoError(w, applock.Acquire(blocker, []string{"a"}))
		seen := -1
		waiter := world.Start(func() error {
			return applock.WithAppLocks(db, []string{"a", "b"}, func(tx *gorm.DB) error {
				return tx.Statement.ConnPool.QueryRowContext(w.Context(), "SELECT total FROM counters").Scan(&seen)
			}, applock.Isolation(sql.LevelRepeatableRead))
		})
		w.AwaitServerWaiters(1)
		require.NoError(w, applock.WithAppLock(w.Rival, "b", world.Increment))
		_, err := applock.PurgeLocks(w.Rival, 0)
		require.NoError(w, err)
		require.NoError(w, blocker.Rollback().Error)
		require.NoError(w, <-waiter)
		assert.Equal(w, 1, seen)
	}, servers...)
}

func TestWithoutAutocommit(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		manual := *w.Database
		manual.DSN += "&autocommit=0"
		db := (&world.World{T: w.T, Database: &manual, Table: true}).Pool()
		h := w.LockSession(db, "a", quick)
		awaitRenewals(w, w.Rival, h, 2)
		assert.True(w, w.Busy("a"))
		require.NoError(w, h.Release())
		assert.False(w, w.Busy("a"))
		assert.NoError(w, applock.WithAppLock(db, "a", world.Nothing))
	}, testdb.MySQL)
}

func TestTimeoutThatEndsTheTransactionGrantsNothing(t *testing.T) {
	t.Parallel()
	d := testdb.NewPrivate(t, testdb.MySQL)
	d.Reconfigure(t, "--innodb-rollback-on-timeout")
	w := world.NewWithTable(t, d)
	w.CreateCounter()
	release := w.Hold(w.Rival, "b")
	err := applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
		assert.ErrorContains(w, applock.Acquire(tx, []string{"b"}), "innodb_rollback_on_timeout")
		return world.Increment(tx)
	})
	assert.True(w, err != nil && w.Total() == 0)
	waiter := world.Start(func() error {
		return applock.WithAppLocks(w.DB, []string{"a", "b"}, func(*gorm.DB) error {
			assert.True(w, w.Busy("a") && w.Busy("b"))
			return nil
		})
	})
	w.AwaitWaiters(w.DB, "b", 1)
	release()
	assert.NoError(w, <-waiter)
}

// The end of a lease does not write the name's row, by which a waiter judges its snapshot.
func TestWaiterReadsWhatALeasesHolderCommitted(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.CreateCounter()
		single := w.Pool() // which cannot find out what the server does
		world.SQLDB(w, single).SetMaxOpenConns(1)
		pools := []*gorm.DB{single}
		if w.Engine == testdb.MySQL {
			w.Wrap = world.EarlySnapshot
			pools = append(pools, w.Pool())
		}
		for i, db := range pools {
			h := w.LockSession(w.DB, "job", applock.Heartbeat(time.Hour))
			expire(w, w.Rival)
			var waiter <-chan error
			require.NoError(w, fenced(h.Context(), w.DB, func(tx *gorm.DB) error {
				waiter = world.Start(func() error { return applock.WithAppLock(db, "job", world.Increment, world.RepeatableRead) })
				w.AwaitServerWaiters(1)
				return world.Increment(tx)
			}))
			require.NoError(w, <-waiter)
			assert.Equal(w, 2*(i+1), w.Total())
			assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
		}
	}, servers...)
}
