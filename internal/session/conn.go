package session

import (
	"context"
	"database/sql"
	"errors"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

var (
	errInDoubt  = errors.New("the connection's state is unknown")
	errNoAnswer = errors.New("the server did not answer in time")
)

// conn is a connection for session locks. It goes back to the pool when its last user leaves.
type conn struct {
	*pool
	sql *sql.Conn
	// ctx ends with the connection. Nothing else cancels a shared connection's statement, as
	// drivers then close the connection.
	ctx    context.Context
	cancel context.CancelCauseFunc
	closed chan struct{}
	// turn is held while statements are sent: since busySince. answered is when it was last given up.
	turn                chan struct{}
	busySince, answered atomic.Pointer[time.Time]
	// limitsFor is the heartbeat for which the server's limits are set, from the first request on.
	// No handle has a longer one, so each notices a partition before the server ends the session.
	limitsFor time.Duration
	// faster tells the heartbeat of a handle that wants it sooner.
	faster chan struct{}
	// probing has room for the one request that probes for a lock of this connection.
	probing chan struct{}
	shown   engine.Shown
	// releasedKeys are the names that it has released under its present ID.
	releasedKeys map[lock.Key]bool

	// The pool's mutex guards these.
	shared, keeps bool
	// users counts the handles, and the requests and releases that are under way.
	users int
	locks map[lock.Key]*heldLock // by folded key: a connection holds only one of those, as it would be granted both
	// handles stay until their release is answered.
	handles map[*Handle]bool
	// interval is the heartbeat's, once that runs.
	interval time.Duration
}

// heldLock is a name that the server has granted once, for as many handles.
type heldLock struct {
	lock.Lock
	handles int
	// probed is when the last probe that was granted began. The connection's probing guards it.
	probed time.Time
}

func (c *conn) connect(a *acquire.Attempt) (err error) {
	c.sql, err = a.Connect()
	return err
}

func (c *conn) on(a *acquire.Attempt) engine.Conn {
	return engine.Conn{Pool: c.sql, Config: a.Config, Shown: &c.shown}
}

// inTurn calls send while nobody else uses the connection. Its context has the values of ctx.
func (c *conn) inTurn(ctx context.Context, send func(context.Context) error) error {
	select {
	case c.turn <- struct{}{}:
		now := time.Now()
		c.busySince.Store(&now)
		defer func() {
			c.busySince.Store(nil)
			c.noteAnswer()
			<-c.turn
		}()
	case <-c.ctx.Done():
	}
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	detached, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	return send(detached)
}

func (c *conn) noteAnswer() {
	now := time.Now()
	c.answered.Store(&now)
}

// silence is how long no statement has been answered, counted from start at the earliest. Waiting
// behind others' statements that are answered says nothing against the connection.
func (c *conn) silence(start time.Time) time.Duration {
	if answered := c.answered.Load(); answered != nil && answered.After(start) {
		start = *answered
	}
	return time.Since(start)
}

// stalled reports whether a statement has had no answer for so long that new requests should not
// queue behind it.
func (c *conn) stalled() bool {
	since := c.busySince.Load()
	return since != nil && c.silence(*since) > lock.CleanupTimeout
}

// untilSilent returns a context, with the values of parent, that ends after a silence of limit.
func (c *conn) untilSilent(parent context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(parent))
	go func() {
		defer cancel()
		for start, left := time.Now(), limit; left > 0; left = limit - c.silence(start) {
			select {
			case <-ctx.Done():
				return
			case <-time.After(left):
			}
		}
	}()
	return ctx, cancel
}

// exchange is inTurn for a user that stops waiting when ctx ends. send then goes on without it, and
// is followed by undo.
func (c *conn) exchange(ctx context.Context, a *acquire.Attempt, send func(context.Context) error, undo func()) (inTime bool, _ error) {
	type result struct {
		err      error
		returned bool
		panicked any
	}
	var started atomic.Bool
	done := make(chan result)
	c.addUsers(1)
	go func() {
		var r result
		defer func() {
			r.panicked = recover()
			select {
			case done <- r:
			case <-ctx.Done():
				defer logPanic(a)
				defer c.leave(a)
				undo()
			}
		}()
		r.err = c.inTurn(ctx, func(detached context.Context) error {
			started.Store(true)
			return send(detached)
		})
		r.returned = true
	}()
	select {
	case r := <-done:
		c.addUsers(-1)
		if r.panicked != nil { // in GORM's logger
			panic(r.panicked)
		} else if !r.returned {
			runtime.Goexit()
		}
		return true, r.err
	case <-ctx.Done():
		if started.Load() {
			c.end(errNoAnswer, c.allLost) // else the heartbeat decides
		}
		return false, errNoAnswer
	}
}

// allLost reports, under the mutex, whether no handle depends on the connection.
func (c *conn) allLost() bool {
	for h := range c.handles {
		if h.Lost() == nil {
			return false
		}
	}
	return true
}

func (c *conn) addUsers(n int) (users int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.users += n
	return c.users
}

// leave ends one use. If that is the last, or the connection has failed, it returns when the
// connection is given back.
func (c *conn) leave(a *acquire.Attempt) {
	last := c.addUsers(-1) == 0
	defer c.awaitClose()
	if !last || c.ctx.Err() != nil {
		return
	}
	defer c.fail(errInDoubt) // unless it was pooled
	ctx, cancel := lock.CleanupContext(a.Ctx)
	defer cancel()
	defer context.AfterFunc(ctx, func() { c.fail(errNoAnswer) })()
	_ = c.inTurn(ctx, func(ctx context.Context) error {
		if c.limitsFor > 0 {
			if err := c.server.EndSession(ctx, c.on(a)); err != nil {
				return err
			}
		}
		c.end(nil, func() bool { return true })
		return nil
	})
}

func (c *conn) awaitClose() {
	if c.ctx.Err() != nil {
		select {
		case <-c.closed:
		case <-time.After(lock.CleanupTimeout): // the driver still has it
		}
	}
}

// fail closes the connection, and with it all its handles. Later calls do nothing.
func (c *conn) fail(cause error) { c.end(cause, func() bool { return true }) }

// end gives the connection back, if the condition holds under the mutex: to the pool if there is no cause.
func (c *conn) end(cause error, condition func() bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil || !condition() {
		return
	}
	c.conns = slices.DeleteFunc(c.conns, func(other *conn) bool { return other == c })
	for h := range c.handles {
		h.lose(cause)
	}
	clear(c.handles)
	c.cancel(cause)
	go func() { // a driver may take its time over a cancelled statement
		defer close(c.closed)
		if c.sql != nil && cause != nil {
			gormx.Discard(c.sql)
		} else if c.sql != nil {
			_ = c.sql.Close()
		}
	}()
}
