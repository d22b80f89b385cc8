package session

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

// Handle is one holder's session lock.
type Handle struct {
	attempt *acquire.Attempt
	// endHold removes the lock from this process's records, once.
	endHold func()
	holder  *acquire.Holder
	lock    lock.Lock
	// The lock is kept by a connection, by a lease, or by both.
	conn  *conn
	lease atomic.Pointer[lease]
	// outer are the session locks under which it was taken, the innermost last.
	outer atomic.Pointer[[]*Handle]
	// scoped says that its context ends with the caller's.
	scoped bool

	ctx       context.Context
	cancel    context.CancelCauseFunc
	loss      atomic.Pointer[error]
	releasing sync.Once
	released  atomic.Bool
}

func (r *request) newHandle(a *acquire.Attempt, l lock.Lock) *Handle {
	h := &Handle{endHold: sync.OnceFunc(r.holder.End), holder: r.holder, lock: l}
	h.ctx, h.cancel = context.WithCancelCause(h.nest(a, r.scoped))
	return h
}

// attach makes the handle for a lock that the connection holds, which is shared from then on.
func (c *conn) attach(r *request, a *acquire.Attempt, l lock.Lock) (*Handle, error) {
	h := r.newHandle(a, l)
	h.conn, a = c, h.attempt

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		h.cancel(nil)
		return nil, context.Cause(c.ctx)
	}
	key := c.server.Fold(l.Key)
	if c.locks[key] == nil {
		c.locks[key] = &heldLock{Lock: l}
	}
	c.locks[key].handles++
	c.handles[h], c.shared = true, true
	c.users++
	if c.interval == 0 {
		c.interval, c.shown.Since = a.Heartbeat, time.Now()
		go c.heartbeat(a)
	} else if a.Heartbeat < c.interval {
		select {
		case c.faster <- struct{}{}:
		default:
		}
	}
	return h, nil
}

// Context ends at Release, or with the cause ErrLockLost.
func (h *Handle) Context() context.Context { return h.ctx }

// Lost returns ErrLockLost if the lock is known to be lost.
func (h *Handle) Lost() error {
	if l := h.lease.Load(); l != nil {
		l.checkTime()
	}
	if loss := h.loss.Load(); loss != nil {
		return *loss
	}
	return nil
}

func (h *Handle) lose(cause error) {
	loss := fmt.Errorf("%w: %.200q: %w", lock.ErrLockLost, h.attempt.Locks[0].Name, cause)
	h.loss.CompareAndSwap(nil, &loss)
	h.cancel(*h.loss.Load())
}

// Release returns ErrLockLost unless the server confirms that the lock was still held. Later calls
// return the same.
func (h *Handle) Release() error {
	h.releasing.Do(func() {
		defer h.endHold()
		defer h.forgetReleased()
		h.unlock()
	})
	return h.Lost()
}

func (h *Handle) unlock() {
	h.released.Store(true)
	h.cancel(nil)
	if h.conn != nil {
		defer h.conn.unlock(h)
	}
	if l := h.lease.Load(); l != nil {
		l.release()
	}
}

func (c *conn) unlock(h *Handle) {
	defer c.leave(h.attempt)
	ctx, cancel := c.untilSilent(h.attempt.Ctx, lock.CleanupTimeout)
	defer cancel()
	inTime, err := c.exchange(ctx, h.attempt, func(ctx context.Context) error {
		defer c.detach(h)
		return c.release(ctx, h.attempt, h.lock.Key)
	}, func() {})
	if err != nil {
		h.lose(err)
	}
	if !inTime {
		c.end(err, c.allLost)
	}
}

func (c *conn) detach(h *Handle) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.handles, h)
}

// run calls fn under the lock, and releases it.
func (h *Handle) run(fn func(ctx context.Context) error) (err error) {
	defer func() {
		if loss := h.Release(); loss != nil {
			err = lock.Wrap(loss, err)
		}
	}()
	if err := lock.Canceled(h.attempt.Ctx); err != nil {
		return err
	}
	return fn(h.ctx)
}
