package session

import (
	"context"
	"errors"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

var errHeartbeatLate = errors.New("the heartbeat got no answer in time")

// heartbeat checks the connection until it ends, as often as its fastest handle wants.
func (c *conn) heartbeat(a *acquire.Attempt) {
	for last := time.Now(); ; {
		a = c.fastest(a)
		select {
		case <-c.ctx.Done():
			return
		case <-c.faster:
			continue
		case last = <-time.After(a.Heartbeat - time.Since(last)):
		}
		a = c.fastest(a)
		answered := make(chan struct{})
		go func(a *acquire.Attempt) {
			defer close(answered)
			defer logPanic(a)
			_ = c.inTurn(a.Ctx, func(ctx context.Context) error { return c.beat(ctx, a) })
		}(a)
		if !c.watch(last, answered) {
			return
		}
	}
}

// fastest returns the request of the handle with the shortest heartbeat, or a if there is no handle.
func (c *conn) fastest(a *acquire.Attempt) *acquire.Attempt {
	c.mu.Lock()
	defer c.mu.Unlock()
	var best *acquire.Attempt
	for h := range c.handles {
		if h.Lost() == nil && (best == nil || h.attempt.Heartbeat < best.Heartbeat) {
			best, a = h.attempt, h.attempt
		}
	}
	c.interval = a.Heartbeat
	return a
}

// slowest returns the longest heartbeat of the handles that are not lost, or 0.
func (c *conn) slowest() (heartbeat time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for h := range c.handles {
		if h.Lost() == nil {
			heartbeat = max(heartbeat, h.attempt.Heartbeat)
		}
	}
	return heartbeat
}

// beat checks one lock for all: the server loses them only together, with its session.
func (c *conn) beat(ctx context.Context, a *acquire.Attempt) error {
	key, ok := c.anyLock()
	if !ok {
		return nil
	}
	c.setLimits(ctx, max(c.slowest(), a.Heartbeat))
	return c.check(ctx, a, key)
}

// watch waits for the heartbeat that began at start, and reports whether the connection goes on.
func (c *conn) watch(start time.Time, answered <-chan struct{}) bool {
	for {
		select {
		case <-answered:
			return true
		case <-c.ctx.Done():
			return false
		case <-c.faster:
		case <-time.After(c.endLate(start)):
		}
	}
}

// endLate ends each handle for which the server has been silent for almost its own heartbeat, and the
// connection with the last of them. It returns when the next could be late.
func (c *conn) endLate(start time.Time) (next time.Duration) {
	limit := func(heartbeat time.Duration) time.Duration { return heartbeat - heartbeat/10 }
	c.end(errHeartbeatLate, func() bool {
		silence, late := c.silence(start), false
		next = min(limit(c.interval), lock.CleanupTimeout)
		for h := range c.handles {
			if h.released.Load() || h.Lost() != nil {
				continue // a release has its own limit
			} else if left := limit(h.attempt.Heartbeat) - silence; left > 0 {
				next = min(next, left)
			} else {
				h.lose(errHeartbeatLate)
				late = true
			}
		}
		return (late || silence >= lock.CleanupTimeout) && c.allLost()
	})
	return next
}
