package session

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

var (
	errLeaseEnded     = errors.New("the lease has expired or was revoked")
	errLeaseUnrenewed = errors.New("the lease could not be renewed in time")
)

// lease keeps a handle's lock in the lock table.
type lease struct {
	engine.Lease
	handle    *Handle
	renewer   *renewer
	heartbeat time.Duration

	// The renewer's mutex guards these. Since is moved on by each renewal.
	expiry  *time.Timer
	failure error
}

// left is how long the holder may go on, by its own monotonic clock. It stops one heartbeat before the
// lease can end, which is its time to wind up, and what the clocks of a cluster's nodes may differ by.
func (l *lease) left() time.Duration {
	return (engine.LeaseHeartbeats-1)*l.heartbeat - time.Since(l.Since)
}

// Token returns that of the context's innermost session lock, if that is a lease.
func Token(ctx context.Context) (int64, bool) {
	if h := handleOf(ctx); h != nil {
		if l := h.lease.Load(); l != nil {
			return l.Token, true
		}
	}
	return 0, false
}

// askAll takes the server's lock or a lease or, in that order, both.
func (r *request) askAll(locks []lock.Lock) (engine.Answer, error) {
	if r.pool.renewer == nil {
		return r.ask(locks)
	} else if r.pool.server == nil {
		return r.askLease(locks)
	}
	for {
		server, err := r.ask(locks)
		if err != nil || !server.Granted() {
			return server, err
		}
		taken := r.granted.lock.Key
		isTaken := func(l lock.Lock) bool { return l.Key == taken }
		answer, err := r.askLease(locks[slices.IndexFunc(locks, isTaken):][:1])
		if err == nil && answer.Granted() {
			answer.Code = max(answer.Code, server.Code)
			return answer, nil
		}
		r.granted.unlock()
		r.granted = nil
		if err != nil || answer.Code != engine.TimedOut || len(locks) == 1 {
			return answer, err
		}
		locks = slices.DeleteFunc(slices.Clone(locks), isTaken)
	}
}

// askLease holds no connection while somebody else has a lease.
func (r *request) askLease(locks []lock.Lock) (engine.Answer, error) {
	mayWait := !r.attempt.Picks() && !locks[0].NoWait
	for pauses := 0; ; pauses++ {
		answer, err := r.tryLease(locks, mayWait)
		if answer.Granted() && pauses > 0 {
			answer.Code = engine.GrantedAfterWait
		}
		if err != nil || answer.Code != engine.TimedOut || !mayWait || !r.holder.Pause(r.attempt, locks, acquire.LeaseBackoff.Delay(pauses)) {
			return answer, err
		}
	}
}

const (
	// leaseWait is how long one try waits for transactions, and so keeps its connection.
	leaseWait = time.Second
	// maxHeartbeat keeps a lease's term from overflowing.
	maxHeartbeat = 365 * 24 * time.Hour
)

func (r *request) tryLease(locks []lock.Lock, mayWait bool) (engine.Answer, error) {
	a := r.step()
	l := &lease{renewer: r.pool.renewer, heartbeat: min(a.Heartbeat, maxHeartbeat)}
	answer, err := r.take(a, l, locks, mayWait)
	if err == nil && answer.Granted() && l.left() > 0 {
		if r.granted == nil {
			r.granted = r.newHandle(a, answer.Taken[0])
		}
		l.handle = r.granted
		l.renewer.add(l)
		return answer, nil
	}
	if !l.Since.IsZero() { // or the name would stay busy for a term
		ctx, cancel := context.WithTimeout(context.WithoutCancel(a.Ctx), leaseWait)
		defer cancel()
		_, _ = l.end(ctx, a)
	}
	if answer.Granted() {
		return engine.Answer{}, a.Describe(acquire.StageServer, lock.Wrap(lock.ErrTimeout, errLeaseLate))
	}
	return answer, err
}

var errLeaseLate = lock.Wrap(acquire.ErrNoAnswer, errors.New("the lease ran out before it was confirmed; use a longer Heartbeat"))

func (r *request) take(a *acquire.Attempt, l *lease, locks []lock.Lock, mayWait bool) (answer engine.Answer, err error) {
	defer r.holder.Waiting(locks)()
	conn, err := a.Connect()
	if err != nil {
		return answer, err
	}
	defer func() { _ = conn.Close() }()
	ctx, cancel := a.ServerContext()
	defer cancel()
	ask := engine.Request{Locks: locks, Heartbeat: l.heartbeat}
	if wait := a.ServerWait(); mayWait {
		ask.Wait = min(wait, leaseWait)
		if wait == lock.Forever {
			ask.Wait = leaseWait
		}
	}
	if l.Lease, answer, err = l.renewer.store.Take(ctx, a.On(conn), ask); err != nil {
		return answer, a.Failure(ctx, acquire.StageServer, err)
	}
	return answer, nil
}

func (l *lease) end(ctx context.Context, a *acquire.Attempt) (stood bool, err error) {
	err = a.Borrow(ctx, func(c engine.Conn) (err error) {
		stood, err = l.renewer.store.Release(ctx, c, l.Lease)
		return err
	})
	return stood, err
}

var releaseBackoff = acquire.Backoff{First: 20 * time.Millisecond, Limit: 500 * time.Millisecond}

// release leaves a lost lease to expire, as its holder may still be at work.
func (l *lease) release() {
	h := l.handle
	left := l.renewer.remove(l)
	if h.Lost() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(h.attempt.Ctx), min(left+l.heartbeat, lock.CleanupTimeout))
	defer cancel()
	for failures := 0; ; failures++ {
		stood, err := l.end(ctx, h.attempt)
		switch {
		case err == nil && stood:
			return
		case err == nil || isPermanent(err) || !acquire.Sleep(ctx, releaseBackoff.Delay(failures)):
			h.lose(cmp.Or(err, errLeaseEnded))
			return
		}
	}
}

// confirm has c's transaction, which has locked the companion, prove that the lease has no successor.
func (l *lease) confirm(a *acquire.Attempt, c engine.Conn) error {
	h := l.handle
	if a.Engine.Leases() == nil {
		return errOtherDatabase
	}
	fenced, err := a.Engine.Leases().Fence(a.Ctx, c, l.terms())
	if err == nil && !fenced && !h.released.Load() {
		if a.Pool != h.attempt.Pool && l.renewer.renew(h.attempt, []*lease{l}) && h.Lost() == nil {
			return errOtherDatabase
		}
		h.lose(errLeaseEnded)
	}
	if err == nil && h.released.Load() {
		err = errNoSessionLock
	}
	return cmp.Or(h.Lost(), a.Engine.Explain(err))
}

func (l *lease) terms() engine.Lease {
	l.renewer.mu.Lock()
	defer l.renewer.mu.Unlock()
	return l.Lease
}
