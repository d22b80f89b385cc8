package cluster_test

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestReadsUnderALockThroughPgpoolGoToThePrimary(t *testing.T) {
	eachPair(t, func(w *world.World, pair *testdb.Pair) {
		w.CreateCounter()
		pair.CatchUp(w)
		pgpool := pair.Pgpool(w)
		defer pair.PauseReplay(w)()
		want := 0
		for _, pgpool.Wrap = range []func(driver.Connector) driver.Connector{nil, applock.Connector} {
			db := world.New(w.T, pgpool).DB
			world.SQLDB(w, db).SetMaxIdleConns(0) // Pgpool-II picks a server for each session's reads
			for name, lock := range map[string]func() error{
				"one":      func() error { return applock.WithAppLock(db, "a", world.Increment) },
				"two":      func() error { return applock.WithAppLocks(db, []string{"a", "b"}, world.Increment) },
				"announce": func() error { return applock.WithAppLock(db, "a", world.Increment, applock.Announce()) },
				"slots":    func() error { return applock.WithAppLock(db, "a", world.Increment, applock.Slots(2)) },
				"snapshot": func() error {
					return applock.WithAppLock(db, "a", world.Increment, applock.Isolation(sql.LevelRepeatableRead))
				},
				"joined": func() error {
					return db.Transaction(func(tx *gorm.DB) error { return applock.WithAppLocks(tx, []string{"a", "b"}, world.Increment) })
				},
				"fenced": func() error {
					return applock.WithSessionLock(db, "a", func(ctx context.Context) error {
						return db.WithContext(ctx).Transaction(func(tx *gorm.DB) error { return cmp.Or(applock.Fence(tx), world.Increment(tx)) })
					})
				},
			} {
				for range 6 {
					require.NoError(w, lock(), name)
					want++
					require.Equal(w, want, w.Total(), "%s, Connector %t", name, pgpool.Wrap != nil)
				}
			}
		}
	}, testdb.Postgres)
}

func withSources(w *world.World, table string, sources ...*testdb.Database) *gorm.DB {
	var config dbresolver.Config
	for _, source := range sources {
		config.Sources = append(config.Sources, source.Dialector())
	}
	resolver := dbresolver.Register(config)
	if table != "" {
		resolver = dbresolver.Register(config, table)
	}
	db := w.Pool()
	require.NoError(w, db.Use(resolver.SetMaxOpenConns(1)))
	w.Cleanup(func() {
		assert.NoError(w, resolver.Call(func(pool gorm.ConnPool) error { return pool.(interface{ Close() error }).Close() }))
	})
	return db
}

func TestSourcesThatDoNotShareTheirLocksAreRefused(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		other := testdb.New(w, w.Engine)
		split := withSources(w, "", w.Database, other)
		for range 8 {
			assert.ErrorContains(w, applock.WithAppLock(split, "a", w.MustNotRun), "several sources")
			assert.ErrorIs(w, split.Scopes(applock.Lock("a")).Exec("DELETE FROM counters").Error, applock.ErrUnsupported)
		}
		tx := w.Begin(withSources(w, "", w.Database, other).Clauses(dbresolver.Write))
		assert.ErrorContains(w, applock.Acquire(tx, []string{"a"}), "several sources", "the transaction has its pool's only connection")
		tx.Rollback()
		assert.ErrorContains(w, applock.Check(split), "several sources")
		assert.ErrorContains(w, applock.Check(withSources(w, "orders", w.Database, other)), "the source of orders", "has dbresolver renamed its field?")

		assert.NoError(w, applock.Check(withSources(w, "orders", other)))
		same := withSources(w, "", w.Database, w.Database)
		world.InParallel(4, func(int) {
			for range 5 {
				assert.NoError(w, applock.WithAppLock(same, "a", world.Increment))
			}
		})
		assert.Equal(w, 20, w.Total())
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

func TestSnapshotThatStartsAtBeginLosesNoUpdate(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		w.Wrap = world.EarlySnapshot
		world.InParallel(4, func(int) {
			db := w.Pool()
			for range 25 {
				assert.NoError(w, applock.WithAppLock(db, "a", world.Increment))
			}
		})
		assert.Equal(w, 100, w.Total())
	}, testdb.MySQL)
}

func TestCheckTriesEachSource(t *testing.T) {
	eachPair(t, func(w *world.World, pair *testdb.Pair) {
		db := withSources(w, "", pair.Primary, pair.Standby)
		for range 8 {
			assert.ErrorContains(w, applock.Check(db), "replica")
		}
	}, testdb.Postgres)
}
