package acquire

import (
	"context"
	"database/sql"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Attempt is one try at a request.
type Attempt struct {
	Request
	Route
	Budget
	// Final is set by a try that must not be repeated.
	Final bool
	// asker is the holder that has sent the request, and cannot be what it waits for.
	asker *Holder
	// Busy says that the last request failed only because somebody else holds a name.
	Busy bool
	// Taken are the locks that were granted, in the caller's order, if the request left a choice.
	Taken []lock.Lock
}

const (
	firstBackoff = 10 * time.Millisecond
	maxBackoff   = time.Second
)

// Retry runs try, each time on a copy of a with a fresh timeout, as often as the options allow.
// try must have rolled back when it fails.
func (a *Attempt) Retry(try func(*Attempt) error) error {
	backoff := firstBackoff
	for n := 1; ; n++ {
		next := *a
		next.Budget = NewBudget(a.Ctx, a.Timeout)
		next.Busy = false
		err := try(&next)
		a.Busy = next.Busy
		if err == nil || n > a.Retries || !next.mayRetry(err) {
			return err
		}
		next.Emit(Event{Kind: EventRetry, Attempt: n, Err: err})
		select {
		case <-time.After(backoff/2 + rand.N(backoff/2)):
			backoff = min(2*backoff, maxBackoff)
		case <-a.Ctx.Done():
			return lock.Wrap(lock.Canceled(a.Ctx), err)
		}
	}
}

func (a *Attempt) mayRetry(err error) bool {
	if a.Final || (a.Try && a.Busy) || (a.Joined != nil && a.Owner == engine.Transaction) || errors.Is(err, lock.ErrCommitUnknown) || errors.Is(err, ErrHeldByContext) {
		return false
	}
	fault := a.Engine.Classify(err)
	return errors.Is(err, lock.ErrTimeout) || errors.Is(err, lock.ErrDeadlock) || fault == engine.Transient || fault == engine.Stale
}

// LimitTransaction applies gorm.Config.DefaultTransactionTimeout as db.Begin would.
func (a *Attempt) LimitTransaction() (cancel context.CancelFunc) {
	if _, limited := a.Ctx.Deadline(); limited || a.Joined != nil || a.Config.DefaultTransactionTimeout <= 0 {
		return func() {}
	}
	a.Ctx, cancel = context.WithTimeout(a.Ctx, a.Config.DefaultTransactionTimeout)
	return cancel
}

// Connect takes a connection of the pool within what is left of the timeout.
func (a *Attempt) Connect() (*sql.Conn, error) {
	ctx, cancel := a.PoolContext()
	defer cancel()
	return a.ConnectWithin(ctx)
}

// ConnectWithin takes a connection of the pool before ctx ends.
func (a *Attempt) ConnectWithin(ctx context.Context) (conn *sql.Conn, err error) {
	if opener, ok := a.Engine.(engine.Opener); ok {
		conn, err = opener.Open(ctx, a.DB)
	} else {
		conn, err = a.DB.Conn(ctx)
	}
	if err != nil {
		return nil, a.Failure(ctx, StagePool, err)
	}
	return conn, nil
}
