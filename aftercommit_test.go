package applock_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/glebarez/sqlite"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/once"
)

// commitLog lists the AfterCommit functions that have run.
type commitLog []string

func (l *commitLog) add(w *world, tx *gorm.DB, name string) {
	w.Helper()
	require.NoError(w, applock.AfterCommit(tx, func() { *l = append(*l, name) }))
}

// hookedRow calls a function in its AfterCreate hook, and so does lockedHookedRow.
type hookedRow struct {
	ID   int                  `gorm:"primaryKey;autoIncrement:false"`
	Hook func(*gorm.DB) error `gorm:"-"`
}

func (r *hookedRow) AfterCreate(tx *gorm.DB) error { return r.Hook(tx) }

type lockedHookedRow struct {
	ID   int                  `gorm:"primaryKey;autoIncrement:false"`
	Hook func(*gorm.DB) error `gorm:"-"`
}

func (lockedHookedRow) TableName() string { return "hooked_rows" }

func (lockedHookedRow) AppLocks() []applock.Template { return []applock.Template{{Name: "row:{ID}"}} }

func (r *lockedHookedRow) BeforeCreate(tx *gorm.DB) error { return r.Hook(tx) }

// seenTransactions are the ways to run fn in a transaction whose commit the plugin sees.
func seenTransactions(w *world, db *gorm.DB) map[string]func(fn func(*gorm.DB) error) error {
	require.NoError(w, w.rival.Migrator().CreateTable(&hookedRow{}))
	require.NoError(w, once.Migrate(w.rival))
	id := 0
	next := func() int { id++; return id }
	ways := map[string]func(func(*gorm.DB) error) error{
		"WithAppLock":  func(fn func(*gorm.DB) error) error { return applock.WithAppLock(db, "a", fn) },
		"locked write": func(fn func(*gorm.DB) error) error { return db.Create(&lockedHookedRow{ID: next(), Hook: fn}).Error },
		"plain write":  func(fn func(*gorm.DB) error) error { return db.Create(&hookedRow{ID: next(), Hook: fn}).Error },
		"write in a hook": func(fn func(*gorm.DB) error) error {
			return db.Create(&hookedRow{ID: next(), Hook: func(tx *gorm.DB) error { return tx.Create(&hookedRow{ID: next(), Hook: fn}).Error }}).Error
		},
		"once.Do": func(fn func(*gorm.DB) error) error {
			_, _, err := once.Do(db, once.Op{Resource: "a", ID: fmt.Sprint(next())}, func(tx *gorm.DB) (int, error) { return 0, fn(tx) })
			return err
		},
	}
	if w.Engine == testdb.MySQL && w.Wrap == nil {
		ways["Transaction"] = func(fn func(*gorm.DB) error) error { return db.Transaction(fn) }
	}
	return ways
}

func eachSeenTransaction(t *testing.T, test func(w *world, run func(fn func(*gorm.DB) error) error), only ...testdb.Engine) {
	each(t, func(w *world) {
		w.createCounter()
		for name, run := range seenTransactions(w, w.db) {
			w.sub(name, func(w *world) { test(w, run) })
		}
	}, only...)
}

func TestAfterCommitRunsAfterEverythingIsReleased(t *testing.T) {
	eachSeenTransaction(t, func(w *world, run func(func(*gorm.DB) error) error) {
		var log commitLog
		before := w.total()
		require.NoError(w, run(func(tx *gorm.DB) error {
			log.add(w, tx, "first")
			require.NoError(w, applock.WithAppLock(tx, "z", func(tx *gorm.DB) error {
				log.add(w, tx, "nested")
				return increment(tx)
			}))
			require.NoError(w, applock.Wrap(tx).AfterCommit(func() {
				assert.Zero(w, sqlDB(w, w.db).Stats().InUse)
				assert.Equal(w, before+1, w.total())
				assert.False(w, w.busy("z"))
				assert.NoError(w, applock.WithAppLocks(w.db, []string{"a", "z"}, nothing, noWait), "the queue still has the names")
				assert.ErrorIs(w, applock.AfterCommit(w.db, func() {}), applock.ErrNoTransaction)
				log = append(log, "last")
			}))
			assert.Empty(w, log)
			return nil
		}))
		require.Equal(w, commitLog{"first", "nested", "last"}, log)
	})
}

func TestAfterCommitIsDroppedByARollback(t *testing.T) {
	eachSeenTransaction(t, func(w *world, run func(func(*gorm.DB) error) error) {
		var log commitLog
		failing := func(tx *gorm.DB) error {
			log.add(w, tx, "dropped")
			return errBoom
		}
		require.ErrorIs(w, run(failing), errBoom)
		require.NoError(w, run(func(tx *gorm.DB) error {
			require.ErrorIs(w, tx.Transaction(failing), errBoom)
			log.add(w, tx, "before")
			require.ErrorIs(w, tx.Transaction(failing), errBoom)
			require.ErrorIs(w, applock.WithAppLock(tx, "z", failing), errBoom)
			require.ErrorIs(w, tx.Transaction(func(tx *gorm.DB) error {
				require.NoError(w, applock.WithAppLock(tx, "z", func(tx *gorm.DB) error { log.add(w, tx, "dropped with its parent"); return nil }))
				return errBoom
			}), errBoom)
			return tx.Transaction(func(tx *gorm.DB) error { log.add(w, tx, "after"); return nil })
		}))
		require.Equal(w, commitLog{"before", "after"}, log)
	})
}

func TestAfterCommitPanicLeavesNothingBehind(t *testing.T) {
	eachSeenTransaction(t, func(w *world, run func(func(*gorm.DB) error) error) {
		for want, exit := range exits {
			var log commitLog
			before := w.total()
			require.Equal(w, want, endingOf(func() {
				_ = run(func(tx *gorm.DB) error {
					assert.NoError(w, applock.AfterCommit(tx, exit))
					log.add(w, tx, "next")
					return applock.WithAppLock(tx, "z", increment)
				})
			}))
			require.Equal(w, commitLog{"next"}, log)
			require.Equal(w, before+1, w.total())
			require.Zero(w, sqlDB(w, w.db).Stats().InUse)
			require.NoError(w, applock.WithAppLocks(w.db, []string{"a", "z"}, nothing, noWait))
			require.False(w, w.busy("z"))
		}
	})
}

func TestAfterCommitIsDroppedByAnUnknownCommit(t *testing.T) {
	each(t, func(w *world) {
		w, proxy := w.proxied()
		for name, run := range seenTransactions(w, w.db) {
			var log commitLog
			require.Error(w, run(func(tx *gorm.DB) error {
				log.add(w, tx, name)
				proxy.CutAtCommit(true)
				return nil
			}))
			require.Empty(w, log)
		}
	}, servers...)
}

// provokeRollback runs a statement with which the server fails the whole transaction.
func (w *world) provokeRollback(tx *gorm.DB) {
	statement := "INSERT OR ROLLBACK INTO counters VALUES (1, 0)"
	switch w.Engine {
	case testdb.MySQL:
		if !w.MariaDB {
			w.Skip("only MariaDB has compound statements")
		}
		statement = "BEGIN NOT ATOMIC ROLLBACK; SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213; END"
	case testdb.Postgres:
		statement = "SELECT 1 / 0"
	}
	assert.Error(w, tx.Exec(statement).Error)
}

// The server answers COMMIT with success when it has already rolled back.
func TestAfterCommitIsDroppedByTheServersRollback(t *testing.T) {
	eachSeenTransaction(t, func(w *world, run func(func(*gorm.DB) error) error) {
		var log commitLog
		require.Error(w, run(func(tx *gorm.DB) error {
			log.add(w, tx, "dropped")
			w.provokeRollback(tx)
			return nil
		}))
		require.Empty(w, log)
	}, testdb.SQLite, testdb.MySQL, testdb.Postgres)
}

func TestAfterCommitRunsOnlyForTheTryThatCommitted(t *testing.T) {
	each(t, func(w *world) {
		var log commitLog
		tries := 0
		db := w.configured(&gorm.Config{PrepareStmt: true})
		require.NoError(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
			tries++
			if log.add(w, tx, fmt.Sprint("try ", tries)); tries < 3 {
				return applock.ErrDeadlock
			}
			require.ErrorIs(w, tx.Transaction(func(tx *gorm.DB) error { log.add(w, tx, "dropped"); return errBoom }), errBoom)
			return nil
		}, applock.Retry(2)))
		require.Equal(w, commitLog{"try 3"}, log)

		ctx, cancel := context.WithCancel(w.Context())
		require.ErrorIs(w, applock.WithAppLock(db.WithContext(ctx), "a", func(tx *gorm.DB) error {
			log.add(w, tx, "cancelled")
			cancel()
			return nil
		}), applock.ErrCanceled)
		require.Len(w, log, 1)
	})
}

func TestAfterCommitRefuses(t *testing.T) {
	each(t, func(w *world) {
		never := func() { w.Error("a refused function ran") }
		require.ErrorIs(w, applock.AfterCommit(nil, never), applock.ErrInvalid)
		require.ErrorIs(w, applock.AfterCommit(w.Open(w), never), applock.ErrNotInstalled)
		require.ErrorIs(w, applock.AfterCommit(w.db, never), applock.ErrNoTransaction)
		var ended *gorm.DB
		require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			ended = tx
			require.ErrorIs(w, applock.AfterCommit(tx, nil), applock.ErrInvalid)
			return applock.AfterCommit(tx.Session(&gorm.Session{DryRun: true}), never)
		}))
		require.ErrorIs(w, applock.AfterCommit(ended, never), applock.ErrNoTransaction)
		if w.Engine == testdb.MySQL || w.Wrap != nil {
			return
		}
		require.NoError(w, w.rival.Migrator().CreateTable(&hookedRow{}))
		refused := func(tx *gorm.DB) error {
			require.ErrorIs(w, applock.AfterCommit(tx, never), applock.ErrUnsupported)
			return tx.Error
		}
		require.NoError(w, w.db.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, refused(tx))
			require.NoError(w, applock.WithAppLock(tx, "a", refused))
			return tx.Create(&hookedRow{ID: 1, Hook: refused}).Error
		}))
	})
}

func ExampleAfterCommit() {
	db, err := gorm.Open(sqlite.Open(":memory:"))
	if err != nil || db.Use(applock.New()) != nil {
		return
	}
	pool, _ := db.DB()
	defer func() { _ = pool.Close() }()
	evict := func(key string) { fmt.Println("evicted", key) }

	err = applock.WithAppLock(db, "invoice:481", func(tx *gorm.DB) error {
		// Change the invoice through tx, then:
		return applock.AfterCommit(tx, func() { evict("invoice:481") })
	})
	fmt.Println(err)
	// Output:
	// evicted invoice:481
	// <nil>
}
