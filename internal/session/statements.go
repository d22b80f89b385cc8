package session

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// The methods here send statements, so their caller has the connection's turn.

var errNotThisSession = errors.New("the session that answered does not hold it")

// maxFailures is how many statements in a row may fail before the connection counts as lost.
const maxFailures = 5

func (c *conn) ask(ctx context.Context, r *request, a *acquire.Attempt, locks []lock.Lock) (engine.Answer, error) {
	request := engine.Request{Locks: locks, Joined: c.limitsFor > 0}
	if a.Heartbeat > c.limitsFor {
		c.limitsFor, request.Heartbeat = a.Heartbeat, a.Heartbeat
	}
	if err := c.renumber(ctx, a, locks); err != nil {
		return engine.Answer{}, err
	}
	answer, err := r.holder.Ask(ctx, a, c.on(a), request)
	// The server may have been demoted during a wait.
	if mayHaveWaited := !locks[0].NoWait; err == nil && answer.Granted() && (mayHaveWaited || !c.proven.Load()) {
		answer, err = c.prove(ctx, a, answer)
	}
	if errors.Is(answer.Cause, engine.ErrReadOnly) || errors.Is(answer.Cause, errLocksNothing) {
		c.fail(answer.Cause)
	}
	return answer, err
}

var errLocksNothing = fmt.Errorf("%w: the server granted a session lock that it then did not hold, as CockroachDB and some poolers do; use LockTable", lock.ErrUnsupported)

// prove turns a grant into a refusal, unless the server confirms it.
func (c *conn) prove(ctx context.Context, a *acquire.Attempt, grant engine.Answer) (engine.Answer, error) {
	if _, hasLocks := c.anyLock(); !hasLocks {
		c.shown.Since = time.Now()
	}
	held, err := c.server.CheckSession(ctx, c.on(a), grant.Taken[0].Key, c.limitsFor)
	switch {
	case errors.Is(err, engine.ErrReadOnly):
		return engine.OnReplica, nil
	case err != nil:
		return engine.Answer{}, err
	case !held:
		return engine.Answer{Code: engine.Invalid, Cause: errLocksNothing}, nil
	}
	c.proven.Store(true)
	return grant, nil
}

// maxReleasedKeys bounds the memory of a connection that takes ever new names.
const maxReleasedKeys = 4096

// renumber gives the connection a new ID before it takes a name again.
func (c *conn) renumber(ctx context.Context, a *acquire.Attempt, locks []lock.Lock) error {
	if len(c.releasedKeys) < maxReleasedKeys && !slices.ContainsFunc(locks, func(l lock.Lock) bool { return c.releasedKeys[l.Key] }) {
		return nil
	}
	clear(c.releasedKeys)
	c.shown.Renumber()
	return c.server.Renumber(ctx, c.on(a))
}

// setLimits fits the server's limits to a heartbeat, on a connection that holds a lock.
func (c *conn) setLimits(ctx context.Context, heartbeat time.Duration) {
	if c.limitsFor != heartbeat {
		c.limitsFor = heartbeat
		c.repair(ctx, errInDoubt, nil)
	}
}

// take asks for the first free one of the candidates. It never asks for a name that the connection
// has, which the server would grant again.
func (c *conn) take(ctx context.Context, r *request, a *acquire.Attempt, candidates []lock.Lock) (answer engine.Answer, h *Handle, err error) {
	others := slices.DeleteFunc(slices.Clone(candidates), func(l lock.Lock) bool { return c.held(l.Key) != nil })
	if len(others) == 0 {
		return c.takeAgain(ctx, r, a, candidates[0])
	}
	err = errInDoubt
	defer func() {
		if err != nil {
			for _, l := range others {
				others = append(others, lock.Lock{Key: l.Companion()})
			}
			c.repair(ctx, err, others)
		}
	}()
	answer, err = c.ask(ctx, r, a, others)
	if err == nil && answer.Granted() {
		h, err = c.attach(r, a, answer.Taken[0])
	}
	return answer, h, err
}

// takeAgain lets a second handle use a lock of the connection, if their modes allow that.
func (c *conn) takeAgain(ctx context.Context, r *request, a *acquire.Attempt, l lock.Lock) (engine.Answer, *Handle, error) {
	switch held := c.held(l.Key); {
	case !c.compatible(held.Lock, l):
		return engine.Answer{Code: engine.TimedOut}, nil, nil
	case !c.covers(held.Lock, l):
		return noConnection, nil, nil
	}
	c.setLimits(ctx, max(c.limitsFor, a.Heartbeat))
	if err := c.check(ctx, a, l.Key); err != nil {
		return engine.Answer{}, nil, err
	}
	h, err := c.attach(r, a, l)
	return engine.Answer{Code: engine.Granted, Taken: []lock.Lock{l}}, h, err
}

func (c *conn) held(key lock.Key) *heldLock {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.locks[c.server.Fold(key)]
}

// release undoes one attach. It fails unless the server confirms that the lock was still held.
func (c *conn) release(ctx context.Context, a *acquire.Attempt, key lock.Key) (err error) {
	c.mu.Lock()
	held := c.locks[c.server.Fold(key)]
	held.handles--
	if held.handles == 0 {
		delete(c.locks, c.server.Fold(key))
	}
	c.mu.Unlock()
	if held.handles > 0 {
		return c.check(ctx, a, key)
	}
	c.releasedKeys[held.Key] = true
	wasHeld, err := false, errInDoubt
	defer func() {
		if err == nil && !wasHeld {
			err = errNotThisSession
			c.fail(err)
		} else if err != nil {
			repaired := c.repair(ctx, err, []lock.Lock{held.Lock})
			if repaired {
				err = nil
			}
		}
	}()
	wasHeld, err = c.server.ReleaseSession(ctx, c.on(a), held.Lock)
	return err
}

// check fails the connection unless the server confirms that it holds key.
func (c *conn) check(ctx context.Context, a *acquire.Attempt, key lock.Key) error {
	return c.verify(ctx, func() (bool, error) { return c.server.CheckSession(ctx, c.on(a), key, c.limitsFor) })
}

// verify fails the connection unless holds, which it repeats after an error, reports true.
func (c *conn) verify(ctx context.Context, holds func() (bool, error)) error {
	for failures := 1; ; failures++ {
		held, err := holds()
		switch {
		case err == nil && held:
			return nil
		case err == nil:
			err = errNotThisSession
		case failures < maxFailures && !errors.Is(err, engine.ErrReadOnly):
			repaired := c.repair(ctx, err, nil)
			if repaired {
				continue
			}
		}
		c.fail(err)
		return err
	}
}

// untraced is for statements that must be sent even if GORM's logger has panicked.
var untraced = &gorm.Config{Logger: logger.Discard}

// repair follows a statement that failed with cause, and may or may not have left the locks in
// drop. It releases those, and reports whether the connection's other locks go on. If it has none,
// or is past repair, it is closed.
func (c *conn) repair(ctx context.Context, cause error, drop []lock.Lock) bool {
	on := engine.Conn{Pool: c.sql, Config: untraced, Shown: &c.shown}
	reset := func() error {
		if err := c.server.RestartSession(ctx, on, c.limitsFor); err != nil {
			return err
		}
		for ; len(drop) > 0; drop = drop[1:] {
			if _, err := c.server.ReleaseSession(ctx, on, drop[0]); err != nil {
				return err
			}
			c.noteAnswer()
		}
		return nil
	}
	if _, hasLocks := c.anyLock(); hasLocks {
		for range maxFailures {
			if reset() == nil {
				return true
			}
		}
	}
	c.fail(cause)
	return false
}

func (c *conn) anyLock() (lock.Key, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, held := range c.locks {
		return held.Key, true
	}
	return lock.Key{}, false
}
