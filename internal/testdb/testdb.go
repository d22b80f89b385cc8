// Package testdb gives tests real databases: throwaway servers, or existing ones named
// by APPLOCK_TEST_POSTGRES_DSN, APPLOCK_TEST_MYSQL_DSN and APPLOCK_TEST_SQLSERVER_DSN.
//
// APPLOCK_TEST_ENGINES restricts a run to a comma-separated list of engines, and
// APPLOCK_TEST_REQUIRE lists those whose absence is a failure: engines, and pgbouncer, standby
// (a PostgreSQL [Pair]), replica (a MariaDB one), pgpool and galera.
// APPLOCK_TEST_SQLSERVER_RCSI turns READ_COMMITTED_SNAPSHOT on or off in each SQL Server database.
//
// Throwaway servers start from a copy of a data folder that is kept in applock-testdb, under the
// user's cache folder. It is safe to delete.
package testdb

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
)

// Engine is a GORM dialect's name.
type Engine string

// The engines.
const (
	SQLite    Engine = "sqlite"
	Postgres  Engine = "postgres"
	MySQL     Engine = "mysql"
	SQLServer Engine = "sqlserver"
)

// errAbsent marks a server that is not installed or configured, as opposed to broken.
var errAbsent = errors.New("not available")

var (
	shared = map[Engine]func() (*server, error){}

	mu      sync.Mutex
	started []*server
	skipped = map[string]error{}
)

func init() {
	for _, e := range []Engine{Postgres, MySQL, SQLServer} {
		shared[e] = sync.OnceValues(func() (*server, error) {
			s, err := sharedServer(e)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				started = append(started, s)
			}
			return s, err
		})
	}
}

// Main runs a package's tests, stops the servers that they started, and says what was
// skipped.
func Main(m *testing.M) int {
	code := m.Run()
	for _, s := range started {
		s.close()
	}
	for _, name := range slices.Sorted(maps.Keys(skipped)) {
		fmt.Printf("skipped %s: %v\n", name, skipped[name])
	}
	return code
}

// Each runs test in parallel on a fresh database of each engine, or of only some.
func Each(t *testing.T, test func(t *testing.T, db *Database), only ...Engine) {
	t.Helper()
	if len(only) == 0 {
		only = []Engine{SQLite, Postgres, MySQL, SQLServer}
	}
	for _, e := range only {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			test(t, New(t, e))
		})
	}
}

func listed(variable, name string) bool {
	return slices.Contains(strings.Split(os.Getenv(variable), ","), name)
}

func skipUnlisted(tb testing.TB, e Engine) {
	tb.Helper()
	if os.Getenv("APPLOCK_TEST_ENGINES") != "" && !listed("APPLOCK_TEST_ENGINES", string(e)) {
		skip(tb, string(e), errors.New("not in APPLOCK_TEST_ENGINES"))
	}
}

func skip(tb testing.TB, name string, reason error) {
	tb.Helper()
	mu.Lock()
	skipped[name] = reason
	mu.Unlock()
	tb.Skipf("%s: %v", name, reason)
}

// need skips the test if the named server is absent and not required, and fails it on any
// other error.
func need(tb testing.TB, name string, err error) {
	tb.Helper()
	if errors.Is(err, errAbsent) && !listed("APPLOCK_TEST_REQUIRE", name) {
		skip(tb, name, err)
	} else if err != nil {
		tb.Fatalf("%s: %v", name, err)
	}
}
