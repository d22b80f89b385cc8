package table_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/mysql"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// The keys come from sha256sum.
func TestFormatNeverChanges(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.AwaitFree("invoice:481")
		require.NoError(w, applock.WithAppLock(w.DB, "é 🔒", world.Nothing, applock.Principal("dbo")))
		w.LockSession(w.DB, "job:%slot2")
		var ids []string
		require.NoError(w, w.Rival.Table("applock_locks").Pluck("id", &ids).Error)
		const job = "0dad00cb22b68f447b058112ff15fe6f"
		assert.ElementsMatch(w, []string{"9e7d4de1745be2c6b6e28a1cfcaa4dc8", "92849cf32c20f70648657ebc43d089f6", job, "l" + job, "p" + job}, ids)
	})
}

func TestScriptMakesATableOfAnyName(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		script, err := applock.LockTableDDL(string(w.Engine), "order")
		require.NoError(w, err)
		path := filepath.Join(w.TempDir(), "locks.sql")
		require.NoError(w, os.WriteFile(path, []byte(script), 0o600))
		w.RunScript(w, path)
		db := w.Pool(applock.LockTable("order"))
		require.NoError(w, applock.Check(db))
		require.NoError(w, applock.MigrateLocks(db))
		w.LockSession(db, "a")
		assert.True(w, leased(w, w.Pool(applock.LockTable("order")), "a"))
		assert.Zero(w, rowCount(w))

		world.InParallel(3, func(int) { assert.NoError(w, applock.MigrateLocks(w.Pool(applock.LockTable("together")))) })
	})
}

func TestBadUseIsRefused(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		plain := w.Open(w)
		require.NoError(w, plain.Use(applock.New()))
		purge := func(db *gorm.DB) error { _, err := applock.PurgeLocks(db, 0); return err }
		_, negative := applock.PurgeLocks(w.DB, -1)
		tx := w.Begin(w.DB)
		for what, err := range map[string]error{
			"a name that is SQL":     w.Open(w).Use(applock.New(applock.LockTable("a; DROP TABLE b"))),
			"KeepServerLocks alone":  w.Open(w).Use(applock.New(applock.KeepServerLocks())),
			"LockTable on a call":    applock.WithAppLock(w.DB, "a", w.MustNotRun, applock.LockTable("")),
			"a purge without it":     purge(plain),
			"a negative age":         negative,
			"a transaction's purge":  purge(tx),
			"a transaction's tables": applock.MigrateLocks(tx),
		} {
			assert.ErrorIs(w, err, applock.ErrInvalid, what)
		}
		_, err := applock.LockTableDDL("sqlserver", "")
		assert.ErrorIs(w, err, applock.ErrUnsupported)
		other := w.Open(w)
		other.Dialector = sqlServer{other.Dialector}
		assert.ErrorIs(w, other.Use(applock.New(applock.LockTable(""))), applock.ErrUnsupported)
	}, testdb.SQLite)
}

type sqlServer struct{ gorm.Dialector }

func (sqlServer) Name() string { return "sqlserver" }

// assertRefused checks each way to lock.
func assertRefused(w *world.World, db *gorm.DB, kind error, words string) {
	w.Helper()
	for way, err := range map[string]error{
		"own transaction":  applock.WithAppLock(db, "a", w.MustNotRun),
		"open transaction": db.Transaction(func(tx *gorm.DB) error { return applock.WithAppLock(tx, "a", w.MustNotRun) }),
		"session lock":     applock.WithSessionLock(db, "a", func(context.Context) error { return w.MustNotRun(nil) }),
		"check":            applock.Check(db),
	} {
		assert.ErrorIs(w, err, kind, way)
		assert.ErrorContains(w, err, words, way)
	}
}

func TestUnusableTableIsAClearError(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		missing := w.Pool(applock.LockTable("missing"))
		assertRefused(w, missing, applock.ErrInvalid, "MigrateLocks")
		assert.ErrorIs(w, applock.Lead(missing, "a", world.Idle), applock.ErrInvalid)

		require.NoError(w, w.DB.Exec("CREATE TABLE keyless AS SELECT * FROM applock_locks").Error)
		unfit := []string{"keyless"}
		if w.Engine == testdb.MySQL {
			require.NoError(w, w.DB.Exec("CREATE TABLE myisam (PRIMARY KEY (id)) ENGINE = MyISAM AS SELECT * FROM applock_locks").Error)
			unfit = append(unfit, "myisam")
		}
		for _, table := range unfit {
			db := w.Pool(applock.LockTable(table))
			assertRefused(w, db, applock.ErrInvalid, "LockTableDDL")
			assert.ErrorContains(w, applock.MigrateLocks(db), "primary key")
		}
	})
}

func TestGrants(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		as := func(grant string) *gorm.DB {
			return (&world.World{T: w.T, Database: w.AsUser(w, grant+" ON applock_locks"), Table: true}).Pool()
		}
		assertRefused(w, as("SELECT"), applock.ErrInvalid, "grant SELECT, INSERT, UPDATE and DELETE")
		db := as("SELECT, INSERT, UPDATE, DELETE")
		require.NoError(w, applock.MigrateLocks(db))
		require.NoError(w, applock.Check(db))
		purged, err := applock.PurgeLocks(db, 0)
		assert.True(w, purged > 0 && err == nil, err)
	}, servers...)
}

func TestDDLDoesNotFreeALockUnseen(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			if err := tx.Migrator().CreateTable(&world.Counter{}); w.Engine == testdb.MySQL {
				assert.ErrorIs(w, err, applock.ErrUnsupported)
			} else {
				assert.NoError(w, err)
			}
			if w.Engine == testdb.MySQL {
				for _, statement := range []string{"-- why\nCREATE TABLE t (n int)", "# why\nDROP TABLE IF EXISTS t", "/*!40000 DROP TABLE IF EXISTS t */", "COMMIT", "begin", "START TRANSACTION", "ROLLBACK"} {
					assert.ErrorIs(w, tx.Exec(statement).Error, applock.ErrUnsupported, statement)
				}
			}
			assert.ErrorIs(w, tx.Transaction(func(*gorm.DB) error { return world.ErrBoom }), world.ErrBoom)
			assert.NoError(w, tx.Exec("CREATE TEMPORARY TABLE scratch (n int)").Error)
			assert.True(w, w.Busy("a"))
			return nil
		}))
	})
}

func TestLockAfterDDLIsRefused(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.CreateCounter()
		// Without the server's version, the plugin sends what it would to MySQL.
		asMySQL, err := gorm.Open(mysql.New(mysql.Config{Conn: world.SQLDB(w, w.Open(w)), SkipInitializeWithVersion: true}), &gorm.Config{Logger: w.DB.Logger})
		require.NoError(w, err)
		require.NoError(w, asMySQL.Use(applock.New(applock.LockTable(""))))
		for _, db := range []*gorm.DB{w.DB, asMySQL} {
			h := w.LockSession(db, "job")
			for _, take := range []func(*gorm.DB) error{
				func(tx *gorm.DB) error { return applock.Acquire(tx, []string{"a", "b"}) },
				func(tx *gorm.DB) error { return applock.WithAppLock(tx, "a", world.Nothing) },
				applock.Fence,
			} {
				require.NoError(w, db.WithContext(h.Context()).Transaction(take))
				assert.ErrorIs(w, db.WithContext(h.Context()).Transaction(func(tx *gorm.DB) error {
					require.NoError(w, tx.Exec("TRUNCATE TABLE counters").Error)
					return take(tx)
				}), applock.ErrUnsupported)
			}
			require.NoError(w, h.Release())
		}
	}, testdb.MySQL)
}
