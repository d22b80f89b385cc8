package applock

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

const (
	firstBackoff = 10 * time.Millisecond
	maxBackoff   = time.Second
)

// retrying runs try, each time with a fresh timeout, as often as Retry allows. try must
// have rolled back when it fails.
func (r *request) retrying(try func() error) error {
	backoff := firstBackoff
	for attempt := 1; ; attempt++ {
		r.started = time.Now()
		err := try()
		if err == nil || attempt > r.retries || (r.joined != nil && !r.session) || !r.retryable(err) {
			return err
		}
		r.audience().tell(Event{Kind: EventRetry, Attempt: attempt, Err: err}, r.locks)
		select {
		case <-time.After(backoff/2 + rand.N(backoff/2)):
			backoff = min(2*backoff, maxBackoff)
		case <-r.ctx.Done():
			return lock.Wrap(lock.Canceled(r.ctx), err)
		}
	}
}

func (r *request) retryable(err error) bool {
	if errors.Is(err, ErrCommitUnknown) || errors.Is(err, errHeldByContext) {
		return false
	}
	fault := r.engine.Classify(err)
	return errors.Is(err, ErrTimeout) || errors.Is(err, ErrDeadlock) || fault == engine.Transient || fault == engine.Stale
}
