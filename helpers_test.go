package applock_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestMain(m *testing.M) {
	if dsn := os.Getenv(workerDSNVariable); dsn != "" {
		os.Exit(incrementInProcess(dsn))
	}
	code := testdb.Main(m)
	// GORM's statement cache never stops its goroutine, and the fuzzer keeps one for signals.
	err := goleak.Find(goleak.IgnoreAnyFunction("gorm.io/gorm/internal/lru.NewLRU[...].func1"), goleak.IgnoreAnyFunction("os/signal.NotifyContext.func1"))
	if code == 0 && err != nil {
		fmt.Println(err)
		code = 1
	}
	os.Exit(code)
}

const (
	// patience is how long a test waits for what must happen.
	patience = 60 * time.Second
	// brief is a timeout that is meant to expire.
	brief = 50 * time.Millisecond
)

var (
	errBoom = errors.New("boom")
	noWait  = applock.Timeout(0)
	servers = []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer}
)

// world is a database with two pools: the one under test and its rival.
type world struct {
	*testing.T
	*testdb.Database
	db, rival *gorm.DB
}

func newWorld(t *testing.T, d *testdb.Database) *world {
	if os.Getenv("APPLOCK_TEST_CONNECTOR") != "" {
		d.Wrap = applock.Connector
	}
	w := &world{T: t, Database: d}
	w.db, w.rival = w.pool(), w.pool()
	return w
}

func each(t *testing.T, test func(*world), only ...testdb.Engine) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, d *testdb.Database) { test(newWorld(t, d)) }, only...)
}

// eachWithConnector is each, with pools that were opened with Connector.
func eachWithConnector(t *testing.T, test func(*world), only ...testdb.Engine) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		d.Wrap = applock.Connector
		test(newWorld(t, d))
	}, only...)
}

// sub runs a subtest in the same world.
func (w *world) sub(name string, test func(*world)) {
	w.Run(name, func(t *testing.T) { test(&world{T: t, Database: w.Database, db: w.db, rival: w.rival}) })
}

func (w *world) pool(opts ...applock.Option) *gorm.DB { return w.configured(&gorm.Config{}, opts...) }

// configured opens a pool with the plugin, and checks that the test leaves none of its
// connections in use.
func (w *world) configured(config *gorm.Config, opts ...applock.Option) *gorm.DB {
	db := w.Open(w, config)
	require.NoError(w, db.Use(applock.New(append([]applock.Option{applock.Timeout(patience)}, opts...)...)))
	pool := sqlDB(w, db)
	w.Cleanup(func() {
		assert.Eventually(w, func() bool { return pool.Stats().InUse == 0 }, patience/4, time.Millisecond, "a connection was left in use")
	})
	return db
}

// proxied returns the world with db, but not rival, behind a proxy.
func (w *world) proxied() (*world, *testdb.Proxy) {
	d, proxy := w.Proxied(w)
	behind := &world{T: w.T, Database: d, rival: w.rival}
	behind.db = behind.pool()
	return behind, proxy
}

func sqlDB(tb testing.TB, db *gorm.DB) *sql.DB {
	pool, err := db.DB()
	require.NoError(tb, err)
	return pool
}

func ptr[T any](value T) *T { return &value }

func nothing(*gorm.DB) error { return nil }

func (w *world) mustNotRun(*gorm.DB) error {
	w.Error("protected code ran without its lock")
	return nil
}

// hold has db hold a name until release.
func (w *world) hold(db *gorm.DB, name string, opts ...applock.Option) (release func()) {
	w.Helper()
	held, released := make(chan struct{}), make(chan struct{})
	done := start(func() error {
		return applock.WithAppLock(db, name, func(*gorm.DB) error {
			close(held)
			<-released
			return nil
		}, opts...)
	})
	select {
	case <-held:
	case err := <-done:
		w.Fatalf("cannot hold %q: %v", name, err)
	}
	release = sync.OnceFunc(func() {
		close(released)
		assert.NoError(w, <-done)
	})
	w.Cleanup(release)
	return release
}

// busy reports whether the rival is refused a name.
func (w *world) busy(name string, opts ...applock.Option) bool {
	w.Helper()
	err := applock.WithAppLock(w.rival, name, nothing, append(opts, noWait)...)
	if !errors.Is(err, applock.ErrTimeout) {
		assert.NoError(w, err)
	}
	return err != nil
}

// awaitFree is for a lock that the server frees when it notices a closed connection.
func (w *world) awaitFree(name string) {
	w.Helper()
	require.NoError(w, applock.WithAppLock(w.rival, name, nothing))
}

func (w *world) await(what string, happened func() bool) {
	w.Helper()
	require.Eventually(w, happened, patience, 2*time.Millisecond, what)
}

// awaitWaiters returns once n of db's callers wait for name, in its queue or at the server.
func (w *world) awaitWaiters(db *gorm.DB, name string, n int) {
	w.Helper()
	w.await("waiters", func() bool {
		infos := localInfo(db, name)
		return len(slices.DeleteFunc(infos, func(i applock.LockInfo) bool { return i.Granted })) == n
	})
}

// localInfo is Inspect without the server, which would need a connection.
func localInfo(db *gorm.DB, name string) []applock.LockInfo {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	infos, _ := applock.Inspect(db.WithContext(ended), name)
	return infos
}

func (w *world) awaitServerWaiters(n int) {
	w.Helper()
	w.await("waiters at the server", func() bool { return w.Waiters(w) == n })
}

func (w *world) held(tx *gorm.DB, name string) applock.Mode {
	w.Helper()
	mode, err := applock.Held(tx, name)
	assert.NoError(w, err)
	return mode
}

func (w *world) begin(db *gorm.DB, opts ...*sql.TxOptions) *gorm.DB {
	w.Helper()
	tx := db.Begin(opts...)
	require.NoError(w, tx.Error)
	w.Cleanup(func() { tx.Session(&gorm.Session{}).Rollback() })
	return tx
}

func (w *world) skipOn(reason string, engines ...testdb.Engine) {
	if slices.Contains(engines, w.Engine) {
		w.Skip(reason)
	}
}

func (w *world) needsDistinctNames() { w.skipOn("all names run in turn", testdb.SQLite) }

func (w *world) needsSharedModes() { w.skipOn("every mode is exclusive", testdb.SQLite, testdb.MySQL) }

func (w *world) skipOnBabelfish(reason string) {
	if w.Babelfish {
		w.Skip("Babelfish " + reason)
	}
}

func start(run func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- run() }()
	return done
}

func inParallel(n int, run func(worker int)) {
	var workers sync.WaitGroup
	for worker := range n {
		workers.Go(func() { run(worker) })
	}
	workers.Wait()
}

// ending is how a call ended. The zero value is runtime.Goexit.
type ending struct {
	returned bool
	panicked any
}

// endingOf runs call on a goroutine of its own, which it may end.
func endingOf(call func()) (e ending) {
	inParallel(1, func(int) {
		defer func() { e.panicked = recover() }()
		call()
		e.returned = true
	})
	return e
}

// exits are the ways to leave a function without returning, by the ending that each gives.
var exits = map[ending]func(){{panicked: errBoom}: func() { panic(errBoom) }, {}: runtime.Goexit}

// counter is a row that is read, then written, so that a missing lock loses updates.
type counter struct {
	ID    int `gorm:"primaryKey;autoIncrement:false"`
	Total int
}

func (w *world) createCounter() {
	require.NoError(w, w.rival.Migrator().CreateTable(&counter{}))
	require.NoError(w, w.rival.Create(&counter{ID: 1}).Error)
}

func increment(tx *gorm.DB) error {
	var c counter
	if err := tx.Take(&c, 1).Error; err != nil {
		return err
	}
	return tx.Model(&c).Update("total", c.Total+1).Error
}

func (w *world) total() int {
	var c counter
	require.NoError(w, w.rival.Take(&c, 1).Error)
	return c.Total
}

// recorder is an observer that keeps its events.
type recorder struct {
	mu     sync.Mutex
	events []applock.Event
}

func (r *recorder) Observe(_ context.Context, e applock.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, e)
}

func (r *recorder) of(kind applock.EventKind) []applock.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.events), func(e applock.Event) bool { return e.Kind != kind })
}

func numbered(n int) []string {
	all := make([]string, n)
	for i := range all {
		all[i] = applock.Name("n", i)
	}
	return all
}
