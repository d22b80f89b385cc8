package applock_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// candidate leads until it loses the lock, or is sent fn's result.
type candidate struct {
	terms  chan context.Context
	resign chan error
	done   <-chan error
	stop   func()
}

func (w *world) stand(db *gorm.DB, opts ...applock.Option) *candidate {
	ctx, stop := context.WithCancel(context.Background())
	c := &candidate{terms: make(chan context.Context, 100), resign: make(chan error), stop: stop}
	ended := make(chan struct{})
	c.done = start(func() error {
		defer close(ended)
		return applock.Wrap(db).WithContext(ctx).Lead("leader", func(ctx context.Context) error {
			c.terms <- ctx
			select {
			case err := <-c.resign:
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		}, append(opts, applock.Heartbeat(time.Second))...)
	})
	w.Cleanup(func() { stop(); <-ended })
	return c
}

func (w *world) nextTerm(c *candidate) context.Context {
	w.Helper()
	select {
	case ctx := <-c.terms:
		return ctx
	case err := <-c.done:
		w.Fatalf("Lead returned %v", err)
	case <-time.After(patience):
		w.Fatal("the candidate was not elected")
	}
	return nil
}

func (w *world) awaitLoss(term context.Context) {
	w.Helper()
	w.await("the loss", func() bool { return term.Err() != nil })
	assert.ErrorIs(w, context.Cause(term), applock.ErrLockLost)
}

func (conformance) KilledLeaderIsReplacedAndStandsAgain(w *world) {
	w.needsSessionLocks()
	first := w.stand(w.db)
	term := w.nextTerm(first)
	id := w.holderOf("leader")
	second := w.stand(w.rival, noWait)
	w.awaitWaiters(w.rival, "leader", 1)
	assert.Empty(w, second.terms)

	w.Kill(w, id)
	w.nextTerm(second)
	w.awaitLoss(term)
	w.awaitWaiters(w.db, "leader", 1)
	assert.Empty(w, first.terms)

	second.resign <- applock.ErrLockLost // of some other lock
	assert.Same(w, applock.ErrLockLost, <-second.done)
	w.nextTerm(first)

	third := w.stand(w.rival)
	w.awaitWaiters(w.rival, "leader", 1)
	third.stop()
	assert.ErrorIs(w, <-third.done, applock.ErrCanceled)
	first.resign <- nil
	assert.NoError(w, <-first.done)
	w.awaitFree("leader")
}

func TestLeaderOutlastsARestart(t *testing.T) {
	t.Parallel()
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL} {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, testdb.NewPrivate(t, e))
			var events recorder
			c := w.stand(w.db, applock.Observe(&events))
			term := w.nextTerm(c)
			w.Restart(w)
			w.awaitLoss(term)
			w.nextTerm(c)
			assert.True(w, w.busy("leader"))
			assert.NotEmpty(w, events.of(applock.EventRetry))
		})
	}
}

func TestLeaderOutlastsAPartition(t *testing.T) {
	each(t, func(w *world) {
		w, proxy := w.proxied()
		var events recorder
		c := w.stand(w.db, applock.Observe(&events))
		term := w.nextTerm(c)
		resume := proxy.Stall()
		defer resume()
		w.awaitLoss(term)
		w.await("a try that gets no answer", func() bool { return len(events.of(applock.EventRetry)) > 1 })
		resume()
		w.nextTerm(c)
	}, servers...)
}

func TestLeadEndsOnWhatNoRetryCures(t *testing.T) {
	each(t, func(w *world) {
		h := w.lockSession(w.db, "leader")
		assert.ErrorIs(w, applock.Lead(w.db.WithContext(h.Context()), "leader", idle), applock.ErrDeadlock)
		require.NoError(w, h.Release())
		require.NoError(w, sqlDB(w, w.db).Close())
		assert.ErrorContains(w, applock.Lead(w.db, "leader", idle), "closed")
	}, servers...)
}
