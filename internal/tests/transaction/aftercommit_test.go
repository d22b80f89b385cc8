package transaction_test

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
	"github.com/gorm-applock/applock/internal/tests/world"
	"github.com/gorm-applock/applock/once"
)

// commitLog lists the AfterCommit functions that have run.
type commitLog []string

func (l *commitLog) add(w *world.World, tx *gorm.DB, name string) {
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
func seenTransactions(w *world.World, db *gorm.DB) map[string]func(fn func(*gorm.DB) error) error {
	require.NoError(w, w.Rival.Migrator().CreateTable(&hookedRow{}))
	require.NoError(w, once.Migrate(w.Rival))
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

func eachSeenTransaction(t *testing.T, test func(w *world.World, run func(fn func(*gorm.DB) error) error), only ...testdb.Engine) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		for name, run := range seenTransactions(w, w.DB) {
			w.Sub(name, func(w *world.World) { test(w, run) })
		}
	}, only...)
}

func TestAfterCommitRunsAfterEverythingIsReleased(t *testing.T) {
	eachSeenTransaction(t, func(w *world.World, run func(func(*gorm.DB) error) error) {
		var log commitLog
		before := w.Total()
		require.NoError(w, run(func(tx *gorm.DB) error {
			log.add(w, tx, "first")
			require.NoError(w, applock.WithAppLock(tx, "z", func(tx *gorm.DB) error {
				log.add(w, tx, "nested")
				return world.Increment(tx)
			}))
			require.NoError(w, applock.Wrap(tx).AfterCommit(func() {
				assert.Zero(w, world.SQLDB(w, w.DB).Stats().InUse)
				assert.Equal(w, before+1, w.Total())
				assert.False(w, w.Busy("z"))
				assert.NoError(w, applock.WithAppLocks(w.DB, []string{"a", "z"}, world.Nothing, world.NoWait), "the queue still has the names")
				assert.ErrorIs(w, applock.AfterCommit(w.DB, func() {}), applock.ErrNoTransaction)
				log = append(log, "last")
			}))
			assert.Empty(w, log)
			return nil
		}))
		require.Equal(w, commitLog{"first", "nested", "last"}, log)
	})
}

func TestAfterCommitIsDroppedByARollback(t *testing.T) {
	eachSeenTransaction(t, func(w *world.World, run func(func(*gorm.DB) error) error) {
		var log commitLog
		failing := func(tx *gorm.DB) error {
			log.add(w, tx, "dropped")
			return world.ErrBoom
		}
		require.ErrorIs(w, run(failing), world.ErrBoom)
		require.NoError(w, run(func(tx *gorm.DB) error {
			require.ErrorIs(w, tx.Transaction(failing), world.ErrBoom)
			log.add(w, tx, "before")
			require.ErrorIs(w, tx.Transaction(failing), world.ErrBoom)
			require.ErrorIs(w, applock.WithAppLock(tx, "z", failing), world.ErrBoom)
			require.ErrorIs(w, tx.Transaction(func(tx *gorm.DB) error {
				require.NoError(w, applock.WithAppLock(tx, "z", func(tx *gorm.DB) error { log.add(w, tx, "dropped with its parent"); return nil }))
				return world.ErrBoom
			}), world.ErrBoom)
			return tx.Transaction(func(tx *gorm.DB) error { log.add(w, tx, "after"); return nil })
		}))
		require.Equal(w, commitLog{"before", "after"}, log)
	})
}

func TestAfterCommitPanicLeavesNothingBehind(t *testing.T) {
	eachSeenTransaction(t, func(w *world.World, run func(func(*gorm.DB) error) error) {
		for want, exit := range world.Exits {
			var log commitLog
			before := w.Total()
			require.Equal(w, want, world.EndingOf(func() {
				_ = run(func(tx *gorm.DB) error {
					assert.NoError(w, applock.AfterCommit(tx, exit))
					log.add(w, tx, "next")
					return applock.WithAppLock(tx, "z", world.Increment)
				})
			}))
			require.Equal(w, commitLog{"next"}, log)
			require.Equal(w, before+1, w.Total())
			require.Zero(w, world.SQLDB(w, w.DB).Stats().InUse)
			require.NoError(w, applock.WithAppLocks(w.DB, []string{"a", "z"}, world.Nothing, world.NoWait))
			require.False(w, w.Busy("z"))
		}
	})
}

func TestAfterCommitIsDroppedByAnUnknownCommit(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		for name, run := range seenTransactions(w, w.DB) {
			var log commitLog
			require.Error(w, run(func(tx *gorm.DB) error {
				log.add(w, tx, name)
				proxy.CutAtCommit(true)
				return nil
			}))
			require.Empty(w, log)
		}
	}, world.Servers...)
}

// provokeRollback runs a statement with which the server fails the whole transaction.
func provokeRollback(w *world.World, tx *gorm.DB) {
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
	eachSeenTransaction(t, func(w *world.World, run func(func(*gorm.DB) error) error) {
		var log commitLog
		require.Error(w, run(func(tx *gorm.DB) error {
			log.add(w, tx, "dropped")
			provokeRollback(w, tx)
			return nil
		}))
		require.Empty(w, log)
	}, testdb.SQLite, testdb.MySQL, testdb.Postgres)
}

func TestAfterCommitRunsOnlyForTheTryThatCommitted(t *testing.T) {
	world.Each(t, func(w *world.World) {
		var log commitLog
		tries := 0
		db := w.Configured(&gorm.Config{PrepareStmt: true})
		require.NoError(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
			tries++
			if log.add(w, tx, fmt.Sprint("try ", tries)); tries < 3 {
				return applock.ErrDeadlock
			}
			require.ErrorIs(w, tx.Transaction(func(tx *gorm.DB) error { log.add(w, tx, "dropped"); return world.ErrBoom }), world.ErrBoom)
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
	world.Each(t, func(w *world.World) {
		never := func() { w.Error("a refused function ran") }
		require.ErrorIs(w, applock.AfterCommit(nil, never), applock.ErrInvalid)
		require.ErrorIs(w, applock.AfterCommit(w.Open(w), never), applock.ErrNotInstalled)
		require.ErrorIs(w, applock.AfterCommit(w.DB, never), applock.ErrNoTransaction)
		var ended *gorm.DB
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			ended = tx
			require.ErrorIs(w, applock.AfterCommit(tx, nil), applock.ErrInvalid)
			return applock.AfterCommit(tx.Session(&gorm.Session{DryRun: true}), never)
		}))
		require.ErrorIs(w, applock.AfterCommit(ended, never), applock.ErrNoTransaction)
		if w.Engine == testdb.MySQL || w.Wrap != nil {
			return
		}
		require.NoError(w, w.Rival.Migrator().CreateTable(&hookedRow{}))
		refused := func(tx *gorm.DB) error {
			require.ErrorIs(w, applock.AfterCommit(tx, never), applock.ErrUnsupported)
			return tx.Error
		}
		require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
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
