package differential

import (
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

const workers = 12

// workload is what twelve workers do at once.
type workload struct {
	name string
	// only lists the engines that can run it, if not all can.
	only []testdb.Engine
	// connections, if set, is the size of each pool.
	connections int
	// foretold says that it can deadlock under locks, and that ReportOnly must say so.
	foretold bool
	// next returns a worker's next operation.
	next func(r *rand.Rand, worker, round int) operation
}

// operation adds so many hits, if it succeeds.
type operation struct {
	hits int
	// statement runs alone, and transaction in one whose model writes lock the names.
	statement, transaction func(*gorm.DB) error
	names                  []string
}

// A workload must add no failure under locks, or be one that ReportOnly foretells and its remedy mends.
func TestConcurrentWorkloadsAddNoFailure(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) { runWorkloads(world.New(t, d)) })
}

func TestConcurrentWorkloadsAddNoFailureUnderSnapshotIsolation(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		if !d.MariaDB {
			t.Skip("only MariaDB has the setting")
		}
		d.DSN += "&innodb_snapshot_isolation=ON"
		runWorkloads(world.New(t, d))
	}, testdb.MySQL)
}

func runWorkloads(w *world.World) {
	w.SkipOnBabelfish("ignores table hints")
	require.NoError(w, w.DB.Migrator().CreateTable(workloadModels...))
	for _, load := range workloads {
		if load.only == nil || slices.Contains(load.only, w.Engine) {
			w.Sub(load.name, load.compare)
		}
	}
}

func (load workload) compare(w *world.World) {
	rounds := world.Size(5, 40)
	events := &world.Recorder{}
	load.run(w, 1, 12, false, w.Pool(applock.ReportOnly(), applock.Observe(events)))
	warnings := events.Of(applock.EventOrder)
	require.Equal(w, load.foretold, len(warnings) > 0, "%v", warnings)
	for _, e := range warnings {
		require.ErrorIs(w, e.Err, applock.ErrLockOrder)
		require.Equal(w, 2, strings.Count(e.Err.Error(), "workloads_test.go:"), e.Err)
	}
	if load.foretold {
		events.Reset()
		load.run(w, 1, 12, true, w.Pool(applock.ReportOnly(), applock.Observe(events)))
		require.Empty(w, events.Of(applock.EventOrder), "with the remedy")
	}

	plain := load.run(w, workers, rounds, false, w.Open(w), w.Open(w))
	locked := load.run(w, workers, rounds, load.foretold, w.Pool(), w.Pool())
	if len(plain) > 0 { // then the same may happen under locks
		w.Logf("%d operations failed in plain GORM, and %d under locks: %s", len(plain), len(locked), plain[0])
		locked = slices.DeleteFunc(locked, func(failure string) bool { return slices.Contains(plain, failure) })
	}
	assert.Zero(w, len(locked), "%q", slices.Compact(locked))
}

// run returns the errors of the operations, sorted. With remedy, a transaction takes its names at its start.
func (load workload) run(w *world.World, workers, rounds int, remedy bool, pools ...*gorm.DB) (failures []string) {
	fillWorkloadTables(w)
	for _, db := range pools {
		world.SQLDB(w, db).SetMaxOpenConns(load.connections)
		world.SQLDB(w, db).SetMaxIdleConns(workers)
		defer world.SQLDB(w, db).SetMaxIdleConns(0)
	}
	var mu sync.Mutex
	hits := 0
	world.InParallel(workers, func(worker int) {
		r := rand.New(rand.NewPCG(*firstSeed, uint64(worker)))
		for round := range rounds {
			op := load.next(r, worker, round)
			err := op.run(pools[worker%len(pools)], remedy)
			mu.Lock()
			if err != nil {
				failures = append(failures, err.Error())
			} else {
				hits += op.hits
			}
			mu.Unlock()
		}
	})
	assert.Equal(w, hits, storedHits(w), "each operation that succeeded was done once")
	slices.Sort(failures)
	return failures
}

func (op operation) run(db *gorm.DB, remedy bool) error {
	switch {
	case op.statement != nil:
		return op.statement(db)
	case remedy:
		return applock.WithAppLocks(db, op.names, op.transaction)
	default:
		return db.Transaction(op.transaction)
	}
}
