package session

import (
	"context"
	"fmt"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

var (
	errNoSessionLock = fmt.Errorf("%w: the transaction's context has no session lock; begin it from db.WithContext(ctx), "+
		"with the context of WithSessionLock, Lead or a Handle that is not released", lock.ErrNotHeld)
	errOtherDatabase = fmt.Errorf("%w: the transaction and the session lock are in different databases, so one cannot fence the other", lock.ErrUnsupported)
)

// Fence is the session locks of a context, to which a transaction is tied.
type Fence []*Handle

// FenceOf returns the session locks of ctx. It leaves out outer ones that were released since, as
// when one lock is exchanged for another.
func FenceOf(ctx context.Context) (f Fence, err error) {
	handles := handlesOf(ctx)
	for _, h := range handles {
		if err := h.Lost(); err != nil {
			return nil, err
		} else if !h.released.Load() {
			f = append(f, h)
		}
	}
	if len(f) == 0 || f[len(f)-1] != handles[len(handles)-1] {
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

// Confirm asks the server whether each lock is still held. a is the request for the companions,
// and granted says whether the transaction has them.
func (f Fence) Confirm(a *acquire.Attempt, granted bool) error {
	for _, h := range f {
		if err := h.confirm(a, granted && a.Pool != h.conn.Pool); err != nil {
			return err
		}
	}
	return nil
}

func (h *Handle) confirm(a *acquire.Attempt, otherPool bool) error {
	c := h.conn
	if !c.useFor(h) {
		return h.ended()
	}
	defer c.leave(h.attempt)
	inTime, err := c.exchange(a.Ctx, h.attempt, func(ctx context.Context) error {
		if h.released.Load() {
			return errNoSessionLock
		}
		if err := c.check(ctx, h.attempt, h.lock.Key); err != nil || !otherPool {
			return err
		}
		return c.checkRefused(ctx, h.attempt, h.lock.Companion())
	}, func() {})
	if loss := h.Lost(); loss != nil {
		return loss
	} else if !inTime {
		return lock.Canceled(a.Ctx)
	}
	return err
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

func (h *Handle) ended() error {
	if loss := h.Lost(); loss != nil {
		return loss
	}
	return errNoSessionLock
}

// checkRefused shows that another pool, which holds key, leads to the connection's database.
func (c *conn) checkRefused(ctx context.Context, a *acquire.Attempt, key lock.Key) (err error) {
	err = errInDoubt
	defer func() {
		if err != nil {
			c.repair(ctx, err, []lock.Lock{{Key: key}, {Key: key.Companion()}})
		}
	}()
	answer, err := c.server.Acquire(ctx, c.on(a), engine.Request{Locks: []lock.Lock{{Key: key}}, Owner: engine.Session, Joined: true})
	switch {
	case err != nil || answer.Code == engine.TimedOut:
		return err
	case answer.Granted():
		return errOtherDatabase
	default:
		return a.Refusal(acquire.StageServer, answer)
	}
}
