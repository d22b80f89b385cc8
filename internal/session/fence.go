package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

var (
	errNoSessionLock = fmt.Errorf("%w: the transaction's context has no session lock; begin it from db.WithContext(ctx), "+
		"with the context of WithSessionLock, Lead or a Handle that is not released", lock.ErrNotHeld)
	errOtherDatabase = fmt.Errorf("%w: the transaction and the session lock are in different databases, so one cannot fence the other", lock.ErrUnsupported)
	errPoolMoved     = errors.New("the pool now connects to another server or database than the one that has the lock")
)

// Fence is the session locks of a context, to which a transaction is tied.
type Fence []*Handle

// FenceOf returns the session locks of ctx. It leaves out outer ones that were released since, as
// when one lock is exchanged for another.
func FenceOf(ctx context.Context) (f Fence, err error) {
	innermost := handleOf(ctx)
	if innermost == nil {
		return nil, errNoSessionLock
	}
	for _, h := range innermost.withOuter() {
		if err := h.Lost(); err != nil {
			return nil, err
		} else if !h.released.Load() {
			f = append(f, h)
		}
	}
	if len(f) == 0 || f[len(f)-1] != innermost {
		return nil, errNoSessionLock
	}
	return f, nil
}

// Companions returns the sorted locks that the transaction must take before Confirm.
func (f Fence) Companions() []lock.Lock {
	locks := make([]lock.Lock, len(f))
	for i, h := range f {
		locks[i] = lock.Lock{Key: h.lock.Companion(), Mode: lock.Shared}
	}
	return lock.Normalize(locks)
}

// Confirm asks the server of each lock whether that is still held, and the transaction's witness too.
// If that is not, stillHas says why the transaction does not have it, or returns nil: then the
// two are on different servers or databases.
func (f Fence) Confirm(a *acquire.Attempt, witness lock.Key, stillHas func() error) error {
	var missing error
	for _, h := range f {
		if h.conn == nil {
			continue
		} else if fenced, err := h.confirm(a, witness); err != nil {
			return err
		} else if fenced || missing != nil {
			continue // a loss of any other matters more
		}
		missing = stillHas()
		if missing == nil && a.Pool != h.conn.Pool {
			missing = errOtherDatabase
		} else if missing == nil {
			h.conn.fail(errPoolMoved)
			return cmp.Or(h.Lost(), errNoSessionLock)
		}
	}
	return missing
}

// ConfirmLeases has c's transaction, which has locked the companions, prove that no lease has a successor.
func (f Fence) ConfirmLeases(a *acquire.Attempt, c engine.Conn) error {
	for _, h := range f {
		if l := h.lease.Load(); l != nil {
			if err := l.confirm(a, c); err != nil {
				return err
			}
		}
	}
	return nil
}

// Lost returns the loss of any of the locks.
func (f Fence) Lost() error {
	for _, h := range f {
		if err := h.Lost(); err != nil {
			return err
		}
	}
	return nil
}

func (h *Handle) confirm(a *acquire.Attempt, witness lock.Key) (bool, error) {
	c := h.conn
	if !c.useFor(h) {
		return false, cmp.Or(h.Lost(), errNoSessionLock)
	}
	defer c.leave(h.attempt)
	var fenced bool
	inTime, err := c.exchange(a.Ctx, h.attempt, func(ctx context.Context) error {
		if h.released.Load() {
			return errNoSessionLock
		}
		return c.verify(ctx, func() (held bool, err error) {
			held, fenced, err = c.server.CheckFence(ctx, c.on(h.attempt), h.lock.Key, witness)
			return held, err
		})
	}, func() {})
	if loss := h.Lost(); loss != nil {
		return false, loss
	} else if !inTime {
		return false, lock.Canceled(a.Ctx)
	}
	return fenced, err
}

// useFor adds a user, if h still is one.
func (c *conn) useFor(h *Handle) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.handles[h] {
		c.users++
	}
	return c.handles[h]
}
