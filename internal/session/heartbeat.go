package session

import (
	"context"
	"errors"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
)

var errHeartbeatLate = errors.New("the heartbeat got no answer in time")

// heartbeat checks the connection until it ends. One lock stands for all: they can only be lost
// together, with the server's session.
func (c *conn) heartbeat(a *acquire.Attempt) {
	for last := time.Now(); ; {
		var interval time.Duration
		a, interval = c.fastest(a)
		select {
		case <-c.ctx.Done():
			return
		case <-c.faster:
			continue
		case last = <-time.After(interval - time.Since(last)):
		}
		stop := c.watch(a)
		_ = c.inTurn(a.Ctx, func(ctx context.Context) error {
			if key, ok := c.anyLock(); ok {
				return c.check(ctx, a, key)
			}
			return nil
		})
		stop()
	}
}

// fastest returns the request of the handle with the shortest heartbeat, or a if there is no
// handle, and the connection's interval.
func (c *conn) fastest(a *acquire.Attempt) (*acquire.Attempt, time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var best *acquire.Attempt
	for h := range c.handles {
		if best == nil || h.attempt.Heartbeat < best.Heartbeat {
			best, a = h.attempt, h.attempt
		}
	}
	c.interval = min(a.Heartbeat, c.slowest)
	return a, c.interval
}

// watch fails the connection if, before stop, almost a heartbeat passes in which no statement is
// answered. Waiting behind others' statements that are answered is no loss.
func (c *conn) watch(a *acquire.Attempt) (stop func()) {
	stopped := make(chan struct{})
	go func() {
		for {
			turns := c.turns.Load()
			select {
			case <-stopped:
				return
			case <-time.After(a.Heartbeat - a.Heartbeat/10):
			}
			if c.turns.Load() == turns {
				c.fail(errHeartbeatLate)
				return
			}
		}
	}()
	return func() { close(stopped) }
}
