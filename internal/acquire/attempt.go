package acquire

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Attempt is one try at a request. It never changes: its methods return copies.
type Attempt struct {
	Request
	Route
	Budget
	// asker is the holder that sends the request, if that holds locks already. It cannot be what the request waits for.
	asker *Holder
	// number counts the tries, from 1. repeats, if set, says whether another follows a refusal.
	number  int
	repeats func(Result, error) bool
}

// Result is what came of an attempt.
type Result struct {
	// Taken are the locks that were granted. If the request left a choice they are in the caller's order.
	Taken []lock.Lock
	// Waited says that they were not free at once.
	Waited bool
	// Busy says that the request failed only because somebody else holds a name.
	Busy bool
}

// For returns the attempt with another request.
func (a Attempt) For(r Request) *Attempt {
	a.Request = r
	return &a
}

// ForLocks returns the attempt for other locks, and why they cannot be sent, if so. It sorts them in place.
func (a *Attempt) ForLocks(locks []lock.Lock) (*Attempt, error) {
	r, err := a.With(locks)
	return a.For(r), err
}

// Within returns the attempt with another budget.
func (a Attempt) Within(b Budget) *Attempt {
	a.Budget = b
	return &a
}

// Along returns the attempt with another route.
func (a Attempt) Along(r Route) *Attempt {
	a.Route = r
	return &a
}

// By returns the attempt as sent by h.
func (a Attempt) By(h *Holder) *Attempt {
	a.asker = h
	return &a
}

// Numbered returns the attempt as try n of a loop, which goes on after the refusals that repeats picks.
func (a Attempt) Numbered(n int, repeats func(Result, error) bool) *Attempt {
	a.number, a.repeats = n, repeats
	return &a
}

// Restarted returns the attempt with its whole timeout ahead of it.
func (a *Attempt) Restarted() *Attempt { return a.Within(NewBudget(a.Ctx, a.Timeout)) }

var retryBackoff = Backoff{First: 10 * time.Millisecond, Limit: time.Second}

// Retry runs try, each time with a fresh timeout, as often as the options allow. try must have
// rolled back when it fails, or else say that its failure is final.
func (a *Attempt) Retry(try func(*Attempt) (final bool, _ error)) error {
	for n := 1; ; n++ {
		next := a.Restarted()
		if n <= a.Retries {
			next = next.Numbered(n, func(r Result, err error) bool { return (!a.Try || !r.Busy) && a.mayRetry(err) })
		}
		final, err := try(next)
		if err == nil || final || n > a.Retries || !a.mayRetry(err) {
			return err
		}
		a.Emit(Event{Kind: EventRetry, Attempt: n, Err: err})
		if !Sleep(a.Ctx, retryBackoff.Delay(n)) {
			return lock.Wrap(lock.Canceled(a.Ctx), err)
		}
	}
}

func (a *Attempt) mayRetry(err error) bool {
	if (a.Joined != nil && a.Owner == engine.Transaction) || errors.Is(err, lock.ErrCommitUnknown) || errors.Is(err, ErrHeldByContext) {
		return false
	}
	fault := a.Engine.Classify(err)
	return errors.Is(err, lock.ErrTimeout) || errors.Is(err, lock.ErrDeadlock) || fault == engine.Transient || fault == engine.Stale
}

// Limited returns the attempt under gorm.Config.DefaultTransactionTimeout, as db.Begin would apply it.
func (a *Attempt) Limited() (*Attempt, context.CancelFunc) {
	if _, limited := a.Ctx.Deadline(); limited || a.Joined != nil || a.Config.DefaultTransactionTimeout <= 0 {
		return a, func() {}
	}
	ctx, cancel := context.WithTimeout(a.Ctx, a.Config.DefaultTransactionTimeout)
	return a.Within(NewBudget(ctx, a.Timeout)), cancel
}

// Connect takes a connection of the pool within what is left of the timeout.
func (a *Attempt) Connect() (*sql.Conn, error) {
	ctx, cancel := a.PoolContext()
	defer cancel()
	return a.ConnectWithin(ctx)
}

// ConnectWithin takes a connection of the pool before ctx ends.
func (a *Attempt) ConnectWithin(ctx context.Context) (*sql.Conn, error) {
	conn, err := a.Engine.Connect(ctx, a.DB)
	if err != nil {
		return nil, a.Failure(ctx, StagePool, err)
	}
	return conn, nil
}
