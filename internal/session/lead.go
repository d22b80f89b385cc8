package session

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

const (
	firstBackoff = 50 * time.Millisecond
	maxBackoff   = time.Second
	// candidateStep is how long a candidate waits at the server before it asks anew, and so how
	// soon it notices a connection that has gone silent.
	candidateStep = 5 * time.Second
)

// Lead is Run again and again, until fn returns without a loss or the context ends.
func (l *Locker) Lead(a *acquire.Attempt, fn func(ctx context.Context) error) error {
	a.Timeout, a.Retries = lock.Forever, 0
	backoff := firstBackoff
	for n := 1; ; n++ {
		h, err := l.lock(a, settings{scoped: true, stepTimeout: candidateStep})
		if err == nil {
			if err = h.run(fn); h.Lost() == nil {
				return err
			}
			backoff = firstBackoff
		} else if isPermanent(err) {
			return err
		}
		if a.Ctx.Err() == nil {
			a.Emit(acquire.Event{Kind: acquire.EventRetry, Attempt: n, Err: err})
		}
		select {
		case <-time.After(backoff/2 + rand.N(backoff/2)):
			backoff = min(2*backoff, maxBackoff)
		case <-a.Ctx.Done():
			if errors.Is(err, lock.ErrCanceled) && errors.Is(err, a.Ctx.Err()) {
				return err
			}
			return lock.Wrap(lock.Canceled(a.Ctx), err)
		}
	}
}

// isPermanent reports whether a request failed for a reason that is no outage. A database is
// read-only for a while in a failover.
func isPermanent(err error) bool {
	if errors.Is(err, engine.ErrReadOnly) {
		return false
	}
	return errors.Is(err, lock.ErrInvalid) || errors.Is(err, lock.ErrUnsupported) || errors.Is(err, acquire.ErrHeldByContext) ||
		strings.Contains(err.Error(), "sql: database is closed") // which database/sql does not export
}
