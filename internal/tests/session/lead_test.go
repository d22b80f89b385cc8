package session_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// candidate leads until it loses the lock, or is sent fn's result.
type candidate struct {
	terms  chan context.Context
	resign chan error
	done   <-chan error
	stop   func()
}

func stand(w *world.World, db *gorm.DB, opts ...applock.Option) *candidate {
	ctx, stop := context.WithCancel(context.Background())
	c := &candidate{terms: make(chan context.Context, 100), resign: make(chan error), stop: stop}
	ended := make(chan struct{})
	c.done = world.Start(func() error {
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

func nextTerm(w *world.World, c *candidate) context.Context {
	w.Helper()
	select {
	case ctx := <-c.terms:
		return ctx
	case err := <-c.done:
		w.Fatalf("Lead returned %v", err)
	case <-time.After(world.Patience):
		w.Fatal("the candidate was not elected")
	}
	return nil
}

func awaitLoss(term context.Context, w *world.World) {
	w.Helper()
	w.Await("the loss", func() bool { return term.Err() != nil })
	assert.ErrorIs(w, context.Cause(term), applock.ErrLockLost)
}

func (conformance) KilledLeaderIsReplacedAndStandsAgain(w *world.World) {
	needsSessionLocks(w)
	first := stand(w, w.DB)
	term := nextTerm(w, first)
	id := holderOf(w, "leader")
	second := stand(w, w.Rival, world.NoWait)
	w.AwaitWaiters(w.Rival, "leader", 1)
	assert.Empty(w, second.terms)

	w.Kill(w, id)
	nextTerm(w, second)
	awaitLoss(term, w)
	w.AwaitWaiters(w.DB, "leader", 1)
	assert.Empty(w, first.terms)

	second.resign <- applock.ErrLockLost // of some other lock
	assert.Same(w, applock.ErrLockLost, <-second.done)
	nextTerm(w, first)

	third := stand(w, w.Rival)
	w.AwaitWaiters(w.Rival, "leader", 1)
	third.stop()
	assert.ErrorIs(w, <-third.done, applock.ErrCanceled)
	first.resign <- nil
	assert.NoError(w, <-first.done)
	w.AwaitFree("leader")
}

func TestLeaderOutlastsARestart(t *testing.T) {
	t.Parallel()
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL} {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			w := world.New(t, testdb.NewPrivate(t, e))
			var events world.Recorder
			c := stand(w, w.DB, applock.Observe(&events))
			term := nextTerm(w, c)
			w.Restart(w)
			awaitLoss(term, w)
			nextTerm(w, c)
			assert.True(w, w.Busy("leader"))
			assert.NotEmpty(w, events.Of(applock.EventRetry))
		})
	}
}

func TestLeaderOutlastsAPartition(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		var events world.Recorder
		c := stand(w, w.DB, applock.Observe(&events))
		term := nextTerm(w, c)
		resume := proxy.Stall()
		defer resume()
		awaitLoss(term, w)
		w.Await("a try that gets no answer", func() bool { return len(events.Of(applock.EventRetry)) > 1 })
		resume()
		nextTerm(w, c)
	}, world.Servers...)
}

func TestLeadEndsOnWhatNoRetryCures(t *testing.T) {
	world.Each(t, func(w *world.World) {
		h := w.LockSession(w.DB, "leader")
		assert.ErrorIs(w, applock.Lead(w.DB.WithContext(h.Context()), "leader", world.Idle), applock.ErrDeadlock)
		require.NoError(w, h.Release())
		require.NoError(w, world.SQLDB(w, w.DB).Close())
		assert.ErrorContains(w, applock.Lead(w.DB, "leader", world.Idle), "closed")
	}, world.Servers...)
}
