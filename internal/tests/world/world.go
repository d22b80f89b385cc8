// Package world has what the black-box suites share: a database with two pools, models, and
// ways to hold a lock and to wait for one.
package world

import (
	"database/sql"
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
)

const (
	// Patience is how long a test waits for what must happen.
	Patience = 60 * time.Second
	// Brief is a timeout that is meant to expire.
	Brief = 50 * time.Millisecond
)

// Values that many tests use.
var (
	ErrBoom = errors.New("boom")
	NoWait  = applock.Timeout(0)
	Servers = []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer}
)

// World is a database with two pools: the one under test and its rival.
type World struct {
	*testing.T
	*testdb.Database
	DB, Rival *gorm.DB
	// Table says that each pool has LockTable.
	Table bool
}

// New makes a world of d.
func New(t *testing.T, d *testdb.Database) *World { return newWorld(t, d, locktest.Wanted(d)) }

// NewWithTable is New, with LockTable on each pool.
func NewWithTable(t *testing.T, d *testdb.Database) *World { return newWorld(t, d, true) }

// EachWithTable is Each, with LockTable on each pool.
func EachWithTable(t *testing.T, test func(*World), only ...testdb.Engine) {
	t.Parallel()
	if len(only) == 0 {
		only = []testdb.Engine{testdb.SQLite, testdb.Postgres, testdb.MySQL}
	}
	testdb.Each(t, func(t *testing.T, d *testdb.Database) { test(NewWithTable(t, d)) }, only...)
}

func newWorld(t *testing.T, d *testdb.Database, table bool) *World {
	if os.Getenv("APPLOCK_TEST_CONNECTOR") != "" {
		d.Wrap = applock.Connector
	}
	w := &World{T: t, Database: d, Table: table}
	w.DB, w.Rival = w.Pool(), w.Pool()
	if table {
		require.NoError(t, applock.MigrateLocks(w.Rival))
	}
	return w
}

// Each runs test in parallel on each engine, or on only some.
func Each(t *testing.T, test func(*World), only ...testdb.Engine) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, d *testdb.Database) { test(New(t, d)) }, only...)
}

// EachWithConnector is each, with pools that were opened with Connector.
func EachWithConnector(t *testing.T, test func(*World), only ...testdb.Engine) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		d.Wrap = applock.Connector
		test(New(t, d))
	}, only...)
}

// Sub runs a subtest in the same world.
func (w *World) Sub(name string, test func(*World)) {
	w.Run(name, func(t *testing.T) { test(&World{T: t, Database: w.Database, DB: w.DB, Rival: w.Rival, Table: w.Table}) })
}

// Pool is Configured with GORM's defaults.
func (w *World) Pool(opts ...applock.Option) *gorm.DB { return w.Configured(&gorm.Config{}, opts...) }

// Configured opens a pool with the plugin, and checks that the test leaves none of its
// connections in use.
func (w *World) Configured(config *gorm.Config, opts ...applock.Option) *gorm.DB {
	db := w.Open(w, config)
	if w.Table {
		opts = append([]applock.Option{applock.LockTable("")}, opts...)
	}
	require.NoError(w, db.Use(applock.New(append([]applock.Option{applock.Timeout(Patience)}, opts...)...)))
	pool := SQLDB(w, db)
	w.Cleanup(func() {
		assert.Eventually(w, func() bool { return pool.Stats().InUse == 0 }, Patience/4, time.Millisecond, "a connection was left in use")
	})
	return db
}

// BehindProxy returns the world with db, but not rival, behind a proxy.
func (w *World) BehindProxy() (*World, *testdb.Proxy) {
	d, proxy := w.Proxied(w)
	behind := &World{T: w.T, Database: d, Rival: w.Rival, Table: w.Table}
	behind.DB = behind.Pool()
	return behind, proxy
}

// SQLDB returns the pool under db.
func SQLDB(tb testing.TB, db *gorm.DB) *sql.DB {
	pool, err := db.DB()
	require.NoError(tb, err)
	return pool
}

// Ptr returns a pointer to value.
func Ptr[T any](value T) *T { return &value }

// Await polls until something has happened.
func (w *World) Await(what string, happened func() bool) {
	w.Helper()
	require.Eventually(w, happened, Patience, 2*time.Millisecond, what)
}

// Begin begins a transaction, which is rolled back when the test ends.
func (w *World) Begin(db *gorm.DB, opts ...*sql.TxOptions) *gorm.DB {
	w.Helper()
	tx := db.Begin(opts...)
	require.NoError(w, tx.Error)
	w.Cleanup(func() { tx.Session(&gorm.Session{}).Rollback() })
	return tx
}

// SkipOn skips the test on some engines.
func (w *World) SkipOn(reason string, engines ...testdb.Engine) {
	if slices.Contains(engines, w.Engine) {
		w.Skip(reason)
	}
}

// Waiters counts the sessions that the server shows waiting for a lock of the world's kind.
func (w *World) Waiters(tb testing.TB) int {
	if w.Table {
		return w.RowWaiters(tb)
	}
	return w.Database.Waiters(tb)
}

// NeedsDistinctNames skips the test where all names are one lock.
func (w *World) NeedsDistinctNames() { w.SkipOn("all names run in turn", testdb.SQLite) }

// NeedsSharedModes skips the test where no lock can be shared.
func (w *World) NeedsSharedModes() {
	w.SkipOn("every mode is exclusive", testdb.SQLite, testdb.MySQL)
	w.SkipWithTable("makes every mode exclusive")
}

// SkipWithTable skips the test under LockTable, on all engines or on only some.
func (w *World) SkipWithTable(reason string, only ...testdb.Engine) {
	if w.Table && (len(only) == 0 || slices.Contains(only, w.Engine)) {
		w.Skip("the lock table " + reason)
	}
}

// IsMySQLItself tells MySQL from MariaDB.
func (w *World) IsMySQLItself() bool { return w.Engine == testdb.MySQL && !w.MariaDB }

// NeedsQuickRefusals skips a test that meets several busy names in one request, where each takes a second.
func (w *World) NeedsQuickRefusals() {
	if w.IsMySQLItself() {
		w.SkipWithTable("waits a second for each busy name on MySQL")
	}
}

// SkipOnBabelfish skips the test on Babelfish.
func (w *World) SkipOnBabelfish(reason string) {
	if w.Babelfish {
		w.Skip("Babelfish " + reason)
	}
}

// RoundTrips is the least of a few runs, which leaves out a new connection's set-up and an idle one's ping.
func RoundTrips(w *World, proxy *testdb.Proxy, run func() error) int64 {
	least := int64(1 << 30)
	for range 4 {
		before := proxy.RoundTrips()
		require.NoError(w, run())
		least = min(least, proxy.RoundTrips()-before)
	}
	return least
}
