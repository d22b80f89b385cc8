// Package soak_test moves money and holds session locks in several processes while it breaks
// things, and then checks what the database recorded.
// docs/soak.md describes it.
package soak_test

import (
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

var (
	operationsFlag = flag.Int("operations", 400, "requests that must be acknowledged")
	faultsFlag     = flag.Int("faults", 19, "faults that must happen")
	faultFlag      = flag.String("fault", "", "the only kind of fault, by name")
	lockTableFlag  = flag.Bool("lock-table", false, "use LockTable, also on Galera")
	seedFlag       = flag.Uint64("seed", 1, "seed of the requests and faults")
)

// patience bounds every wait for something that should happen promptly.
const patience = 2 * time.Minute

const workerCount = 4

var engines = []testdb.Engine{testdb.Postgres, testdb.MySQL}

func TestMain(m *testing.M) {
	if settings := os.Getenv(workerVariable); settings != "" {
		if err := runWorker(settings); err != nil {
			fmt.Fprintln(os.Stderr, "worker:", err)
			os.Exit(1)
		}
		return
	}
	os.Exit(testdb.Main(m))
}

// soakWorkers have each pair of an isolation level and a pool with or without Connector. The levels
// are the engine's default, and the other of read committed and repeatable read.
func soakWorkers(engine testdb.Engine) []workerSettings {
	other := map[testdb.Engine]sql.IsolationLevel{testdb.Postgres: sql.LevelRepeatableRead, testdb.MySQL: sql.LevelReadCommitted}[engine]
	workers := [workerCount]workerSettings{{}, {Isolation: other, Connector: true}, {Connector: true}, {Isolation: other}}
	return workers[:]
}

func TestSoak(t *testing.T) {
	for _, engine := range engines {
		t.Run(string(engine), func(t *testing.T) {
			t.Parallel()
			var noPair bool
			t.Run("pair", func(t *testing.T) {
				defer func() { noPair = t.Skipped() }()
				runSoak(t, newPair(t, engine, *lockTableFlag))
			})
			if noPair {
				runSoak(t, servers{db: testdb.NewPrivate(t, engine), lockTable: *lockTableFlag})
			}
		})
	}
	if *lockTableFlag {
		t.Run("galera", func(t *testing.T) {
			t.Parallel()
			runSoak(t, newGalera(t))
		})
	}
}

func runSoak(t *testing.T, s servers) {
	c := newCluster(t, s, soakWorkers(s.db.Engine)...)
	var r results
	require.NoError(t, c.admin.Raw("SELECT version()").Scan(&r.server).Error)
	t.Logf("seed %d on %s, with %s and %d cores", *seedFlag, r.server, runtime.Version(), runtime.NumCPU())

	started := time.Now()
	r.faults = c.soak(*operationsFlag, *faultsFlag, *seedFlag)
	r.run = time.Since(started)
	r.history = c.finish()

	started = time.Now()
	r.violations = r.check()
	r.checked = time.Since(started)
	t.Log(r.tables())
	require.NoError(t, errors.Join(r.violations...))
}
