// Package cluster_test tests the servers' own locks on replicas, behind proxies, on clusters and across a change of primary.
package cluster_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestMain(m *testing.M) { world.Main(m) }

// eachPair runs test with a world on the primary of each kind of pair.
func eachPair(t *testing.T, test func(*world.World, *testdb.Pair), engines ...testdb.Engine) {
	t.Parallel()
	if len(engines) == 0 {
		engines = []testdb.Engine{testdb.Postgres, testdb.MySQL}
	}
	for _, e := range engines {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			pair := testdb.NewPair(t, e, testdb.Asynchronous)
			test(world.New(t, pair.Primary), pair)
		})
	}
}

// eachKind returns the error of each kind of lock.
func eachKind(w *world.World, db *gorm.DB) []error {
	_, freeErr := applock.WithFreeLocks(db, []string{"a"}, 1, func(*gorm.DB, []string) error { return w.MustNotRun(nil) })
	return []error{
		applock.WithAppLock(db, "a", w.MustNotRun),
		applock.WithAppLocks(db, []string{"a", "b"}, w.MustNotRun),
		db.Transaction(func(tx *gorm.DB) error { return applock.Acquire(tx, []string{"a"}) }),
		applock.WithSessionLock(db, "a", func(context.Context) error { return w.MustNotRun(nil) }),
		freeErr,
		applock.Check(db),
	}
}

func assertRefused(w *world.World, db *gorm.DB, words ...string) {
	w.Helper()
	for i, err := range eachKind(w, db) {
		assert.ErrorIs(w, err, applock.ErrUnsupported, i)
		for _, word := range words {
			assert.ErrorContains(w, err, word, i)
		}
	}
}

// candidate is a Lead call. It sends the context of each of its terms.
func candidate(w *world.World, db *gorm.DB, opts ...applock.Option) <-chan context.Context {
	ctx, stop := context.WithCancel(w.Context())
	terms := make(chan context.Context, 16)
	done := world.Start(func() error {
		return applock.Lead(db.WithContext(ctx), "leader", func(ctx context.Context) error {
			terms <- ctx
			<-ctx.Done()
			return nil
		}, append(opts, applock.Heartbeat(time.Second))...)
	})
	w.Cleanup(func() {
		stop()
		<-done
	})
	return terms
}

func receive[T any](w *world.World, what string, from <-chan T) (value T) {
	w.Helper()
	select {
	case value = <-from:
	case <-time.After(world.Patience):
		w.Fatal("gave up waiting for", what)
	}
	return value
}
