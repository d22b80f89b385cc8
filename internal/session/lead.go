package session

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// candidateStep is how long a candidate waits at the server before it asks anew, and so how soon it
// notices a connection that has gone silent.
const candidateStep = 5 * time.Second

// candidateDial is how long it waits for a new connection.
const candidateDial = 20 * time.Second

var leadBackoff = acquire.Backoff{First: 50 * time.Millisecond, Limit: time.Second}

// Lead is Run again and again, until fn returns without a loss or the context ends. The attempt's
// timeout must be Forever.
func (l *Locker) Lead(a *acquire.Attempt, fn func(ctx context.Context) error) error {
	for n, failures := 1, 1; ; n, failures = n+1, failures+1 {
		try := a.Numbered(n, func(_ acquire.Result, err error) bool { return !isPermanent(err) })
		h, _, err := l.lock(try, settings{scoped: true, stepTimeout: candidateStep})
		if err == nil {
			err = h.run(fn)
			if h.Lost() == nil {
				return err
			}
			failures = 1
		} else if isPermanent(err) {
			return err
		}
		if a.Ctx.Err() == nil {
			a.Emit(acquire.Event{Kind: acquire.EventRetry, Attempt: n, Err: err})
		}
		if acquire.Sleep(a.Ctx, leadBackoff.Delay(failures)) {
			continue
		} else if errors.Is(err, lock.ErrCanceled) && errors.Is(err, a.Ctx.Err()) {
			return err
		}
		return lock.Wrap(lock.Canceled(a.Ctx), err)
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
