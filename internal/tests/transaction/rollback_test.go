package transaction_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
)

// A statement can end the transaction on the server. What fn writes after swallowing that
// error would otherwise commit by itself, without the lock.
func TestServerRollbackUnderFnStoresNothing(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		pools := []*gorm.DB{w.DB}
		if w.Engine == testdb.MySQL {
			w.DSN += "&autocommit=0"
			pools = append(pools, w.Pool())
		}
		rollbacks := serverRollbacks(w)
		delete(rollbacks, "past GORM") // no callback sees it
		for name, provoke := range rollbacks {
			for _, db := range pools {
				assert.Error(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
					require.Error(w, provoke(tx), name)
					tx.Create(&world.Counter{ID: 99})
					return nil
				}), name)
				assert.ErrorIs(w, w.Rival.Take(&world.Counter{}, 99).Error, gorm.ErrRecordNotFound, name)
				assert.False(w, w.Busy("a"))
			}
		}
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

func serverRollbacks(w *world.World) map[string]func(*gorm.DB) error {
	exec := func(sql string) func(*gorm.DB) error { return func(tx *gorm.DB) error { return tx.Exec(sql).Error } }
	pastGORM := func(sql string) func(*gorm.DB) error {
		return func(tx *gorm.DB) error {
			_, err := tx.Statement.ConnPool.ExecContext(w.Context(), sql)
			return err
		}
	}
	switch w.Engine {
	case testdb.SQLite:
		const statement = "INSERT OR ROLLBACK INTO counters VALUES (1, 0)"
		return map[string]func(*gorm.DB) error{"Exec": exec(statement), "past GORM": pastGORM(statement)}
	case testdb.Postgres:
		return map[string]func(*gorm.DB) error{"Exec": exec("SELECT 1 / 0")}
	}
	require.NoError(w, w.Rival.Create(&[]world.Counter{{ID: 2}, {ID: 3}, {ID: 4}, {ID: 5}, {ID: 6}}).Error)
	// InnoDB rolls back the lighter of two deadlocked transactions, whichever waits first.
	deadlock := func(second func(*gorm.DB) error) func(*gorm.DB) error {
		return func(tx *gorm.DB) error {
			heavy := w.Rival.Begin()
			defer heavy.Rollback()
			for n := range 20 {
				require.NoError(w, heavy.Exec("UPDATE counters SET total = total + 1 WHERE id = ?", 3+n%4).Error)
			}
			require.NoError(w, tx.Exec("UPDATE counters SET total = total + 1 WHERE id = 1").Error)
			blocked := world.Start(func() error { return heavy.Exec("UPDATE counters SET total = 1 WHERE id = 1").Error })
			defer func() { <-blocked }()
			return second(tx)
		}
	}
	return map[string]func(*gorm.DB) error{
		"Exec":      deadlock(exec("UPDATE counters SET total = 1 WHERE id = 3")),
		"past GORM": deadlock(pastGORM("UPDATE counters SET total = 1 WHERE id = 3")),
		"Scan": deadlock(func(tx *gorm.DB) error {
			return tx.Raw("SELECT id FROM counters ORDER BY id FOR UPDATE").Scan(&[]int{}).Error
		}),
	}
}

func TestHarmlessStatementErrorLetsTheRestCommit(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			require.Error(w, tx.Create(&world.Counter{ID: 1}).Error)
			return world.Increment(tx)
		}))
		assert.Equal(w, 1, w.Total())
	}, testdb.SQLite, testdb.MySQL)
}

// packageWrites are the ways in which this module's packages write in a transaction.
func packageWrites(w *world.World) map[string]func(tx *gorm.DB) error {
	require.NoError(w, outbox.Migrate(w.Rival))
	require.NoError(w, once.Migrate(w.Rival))
	return map[string]func(*gorm.DB) error{
		"outbox": func(tx *gorm.DB) error { return outbox.Add(tx, outbox.Message{Topic: "charge"}) },
		"once": func(tx *gorm.DB) error {
			_, _, err := once.Do(tx, once.Op{Resource: "a", ID: "1"}, func(tx *gorm.DB) (int, error) { return 0, world.Increment(tx) })
			return err
		},
	}
}

func rowsIn(w *world.World, table string) (n int64) {
	require.NoError(w, w.Rival.Table(table).Count(&n).Error)
	return n
}

func TestNoPackageWritesAfterAServerRollback(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		writes, rollbacks := packageWrites(w), serverRollbacks(w)
		transactions := map[string]func(fn func(*gorm.DB) error) error{
			"locked": func(fn func(*gorm.DB) error) error { return applock.WithAppLock(w.DB, "a", fn) },
			"plain":  func(fn func(*gorm.DB) error) error { return w.DB.Transaction(fn) },
			"no savepoints": func(fn func(*gorm.DB) error) error {
				return applock.WithAppLock(w.DB.Session(&gorm.Session{DisableNestedTransaction: true}), "a", fn)
			},
			"no plugin": func(fn func(*gorm.DB) error) error { return w.Open(w).Transaction(fn) },
		}
		for kind, inTransaction := range transactions {
			for cause, provoke := range rollbacks {
				for name, write := range writes {
					what := kind + ", " + cause + ", " + name
					assert.Error(w, inTransaction(func(tx *gorm.DB) error {
						require.NoError(w, world.Increment(tx))
						require.Error(w, provoke(tx), what)
						assert.Error(w, write(tx), what)
						return nil
					}), what)
					require.Zero(w, int64(w.Total())+rowsIn(w, "applock_outbox")+rowsIn(w, "applock_once"), what)
				}
			}
		}
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

// Without autocommit the statement after the rollback opens a new transaction, which hides it.
func TestNoPackageWritesAfterAHiddenServerRollback(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		writes, rollbacks := packageWrites(w), serverRollbacks(w)
		writes["lock"] = func(tx *gorm.DB) error { return applock.WithAppLock(tx, "a", world.Increment) }
		w.DSN += "&autocommit=0"
		db := w.Pool()
		for cause, provoke := range rollbacks {
			for name, write := range writes {
				assert.Error(w, db.Transaction(func(tx *gorm.DB) error {
					require.Error(w, provoke(tx))
					require.NoError(w, tx.Take(&world.Counter{}).Error, "a statement without a lock runs as in plain GORM")
					assert.Error(w, write(tx), "%s, %s", cause, name)
					return nil
				}), "%s, %s", cause, name)
				require.Zero(w, int64(w.Total())+rowsIn(w, "applock_outbox")+rowsIn(w, "applock_once"), "%s, %s", cause, name)
			}
		}
	}, testdb.MySQL)
}

func TestRollbackByAPackagesOwnWriteIsNoticed(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		writes := packageWrites(w)
		for _, table := range []string{"applock_outbox", "applock_once"} {
			require.NoError(w, w.DB.Exec("CREATE TRIGGER no_"+table+" BEFORE INSERT ON "+table+" BEGIN SELECT RAISE(ROLLBACK, 'no'); END").Error)
		}
		for name, write := range writes {
			assert.Error(w, applock.WithAppLock(w.DB.Session(&gorm.Session{DisableNestedTransaction: true}), "a", func(tx *gorm.DB) error {
				require.Error(w, write(tx))
				_ = world.Increment(tx)
				return nil
			}), name)
			assert.Zero(w, w.Total(), name)
		}
	}, testdb.SQLite)
}

func TestNoLockInACallersTransactionThatTheServerRolledBack(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		tx := w.Begin(w.DB)
		require.Error(w, serverRollbacks(w)["Exec"](tx))
		assert.Error(w, applock.WithAppLock(tx, "a", w.MustNotRun))
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

func TestRefusedCommitFreesSQLitesWriteLock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		require.NoError(w, w.DB.Exec("PRAGMA foreign_keys = ON").Error)
		require.NoError(w, w.DB.Exec("CREATE TABLE late (id int PRIMARY KEY, parent int REFERENCES late DEFERRABLE INITIALLY DEFERRED)").Error)
		assert.ErrorContains(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			require.NoError(w, tx.Exec("INSERT INTO late VALUES (1, 2)").Error)
			return nil
		}), "FOREIGN KEY")
		assert.False(w, w.Busy("a"))
		assert.NoError(w, applock.WithAppLock(w.DB, "a", world.Nothing))
		assert.Zero(w, rowsIn(w, "late"))
	}, testdb.SQLite)
}
