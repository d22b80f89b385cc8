package world

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"sync"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// Nothing is protected code that does nothing.
func Nothing(*gorm.DB) error { return nil }

// MustNotRun is protected code that fails the test.
func (w *World) MustNotRun(*gorm.DB) error {
	w.Error("protected code ran without its lock")
	return nil
}

// Hold has db hold a name until release.
func (w *World) Hold(db *gorm.DB, name string, opts ...applock.Option) (release func()) {
	w.Helper()
	held, released := make(chan struct{}), make(chan struct{})
	done := Start(func() error {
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

// Busy reports whether the rival is refused a name.
func (w *World) Busy(name string, opts ...applock.Option) bool {
	w.Helper()
	err := applock.WithAppLock(w.Rival, name, Nothing, append(opts, NoWait)...)
	if !errors.Is(err, applock.ErrTimeout) {
		assert.NoError(w, err)
	}
	return err != nil
}

// AwaitFree is for a lock that the server frees when it notices a closed connection.
func (w *World) AwaitFree(name string) {
	w.Helper()
	require.NoError(w, applock.WithAppLock(w.Rival, name, Nothing))
}

// AwaitWaiters returns once n of db's callers wait for name, in its queue or at the server.
func (w *World) AwaitWaiters(db *gorm.DB, name string, n int) {
	w.Helper()
	w.Await("waiters", func() bool {
		infos := LocalInfo(db, name)
		return len(slices.DeleteFunc(infos, func(i applock.LockInfo) bool { return i.Granted })) == n
	})
}

// LocalInfo is Inspect without the server, which would need a connection.
func LocalInfo(db *gorm.DB, name string) []applock.LockInfo {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	infos, _ := applock.Inspect(db.WithContext(ended), name)
	return infos
}

// AwaitServerWaiters returns once n sessions of the database wait for a lock.
func (w *World) AwaitServerWaiters(n int) {
	w.Helper()
	w.Await("waiters at the server", func() bool { return w.Waiters(w) == n })
}

// Held is applock.Held, which must not fail.
func (w *World) Held(tx *gorm.DB, name string) applock.Mode {
	w.Helper()
	mode, err := applock.Held(tx, name)
	assert.NoError(w, err)
	return mode
}

// Numbered returns n different names.
func Numbered(n int) []string {
	all := make([]string, n)
	for i := range all {
		all[i] = applock.Name("n", i)
	}
	return all
}

// Takes returns what WithFreeLocks takes, and checks that exactly those of the free ones are locked.
func (w *World) Takes(db *gorm.DB, free, candidates []string, limit int, opts ...applock.Option) (names []string) {
	w.Helper()
	ran, err := applock.Wrap(db).WithFreeLocks(candidates, limit, func(tx *gorm.DB, taken []string) error {
		names = taken
		for _, name := range free {
			assert.Equal(w, slices.Contains(taken, name), w.Held(tx, name) != applock.NoLock, name)
			assert.Equal(w, slices.Contains(taken, name) || w.Engine == testdb.SQLite, w.Busy(name), name)
		}
		return nil
	}, opts...)
	require.NoError(w, err)
	assert.Equal(w, len(names) > 0, ran)
	return names
}

// LockSession holds a session lock until the test ends, at the latest.
func (w *World) LockSession(db *gorm.DB, name string, opts ...applock.Option) *applock.Handle {
	w.Helper()
	h, err := applock.Wrap(db).LockSession(name, opts...)
	require.NoError(w, err)
	w.Cleanup(func() { _ = h.Release() })
	return h
}

// RepeatableRead asks for that isolation level.
var RepeatableRead = applock.Isolation(sql.LevelRepeatableRead)

// Idle is Nothing for a session lock.
func Idle(context.Context) error { return nil }
