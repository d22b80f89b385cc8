package session_test

import (
	"context"
	"database/sql"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// These tests are about what locks that share a connection do to each other. The root package's
// tests have the contract of a single lock.

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

const patience = time.Minute

var (
	servers     = []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer}
	noHeartbeat = applock.Heartbeat(time.Hour)
)

// world is a database with the pool under test, which is behind a proxy, and its rival.
type world struct {
	*testing.T
	*testdb.Database
	proxy     *testdb.Proxy
	db, rival *gorm.DB
}

func each(t *testing.T, test func(*world), only ...testdb.Engine) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		w := &world{T: t, Database: d}
		behind, proxy := d.Proxied(t)
		w.proxy, w.db, w.rival = proxy, w.use(behind.Open(t)), w.use(d.Open(t))
		test(w)
	}, only...)
}

// use registers the plugin, and checks that the test leaves no connection in use.
func (w *world) use(db *gorm.DB) *gorm.DB {
	require.NoError(w, db.Use(applock.New(applock.Timeout(patience), applock.Heartbeat(patience))))
	w.Cleanup(func() { w.await("the connections", func() bool { return w.pool(db).Stats().InUse == 0 }) })
	return db
}

func (w *world) pool(db *gorm.DB) *sql.DB {
	pool, err := db.DB()
	require.NoError(w, err)
	return pool
}

func (w *world) lock(db *gorm.DB, name string, opts ...applock.Option) *applock.Handle {
	w.Helper()
	h, err := applock.LockSession(db, name, opts...)
	require.NoError(w, err)
	w.Cleanup(func() { _ = h.Release() })
	return h
}

func (w *world) busy(db *gorm.DB, name string, opts ...applock.Option) bool {
	w.Helper()
	h, ok, err := applock.TryLockSession(db, name, opts...)
	assert.NoError(w, err)
	if ok {
		assert.NoError(w, h.Release())
	}
	return !ok
}

func (w *world) await(what string, happened func() bool) {
	w.Helper()
	require.Eventually(w, happened, patience, 2*time.Millisecond, what)
}

func idle(context.Context) error { return nil }

func start(run func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- run() }()
	return done
}

// pausingLogger keeps the first statement that it traces from returning.
type pausingLogger struct {
	logger.Interface
	pause func()
}

func (l pausingLogger) Trace(context.Context, time.Time, func() (string, int64), error) { l.pause() }

// startPaused starts a session lock, and returns while its first statement has the connection.
func (w *world) startPaused(ctx context.Context, name string) (done <-chan error, resume func()) {
	paused, resumed := make(chan struct{}), make(chan struct{})
	db := w.db.Session(&gorm.Session{Context: ctx, Logger: pausingLogger{logger.Discard, sync.OnceFunc(func() {
		close(paused)
		<-resumed
	})}})
	done = start(func() error { return applock.WithSessionLock(db, name, idle) })
	<-paused
	resume = sync.OnceFunc(func() { close(resumed) })
	w.Cleanup(resume)
	return done, resume
}

func nothing(*gorm.DB) error { return nil }
