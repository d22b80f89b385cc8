package applock

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// WithSessionLock runs fn while a dedicated connection holds the lock on resource. It is
// for work that spans transactions, such as a nightly job.
//
// A [Heartbeat] checks the lock. If it is lost, ctx ends with the cause [ErrLockLost], and
// the call returns that error even if fn returns nil. The lock does not fence fn's writes,
// which run on other connections: pass ctx to them, and guard what must not happen twice.
//
// Holders are capped at one less than the pool's size, so that their work can get a
// connection. Requesting a name that ctx already holds fails at once with [ErrDeadlock].
// SQLite has no session locks.
func WithSessionLock(db *gorm.DB, resource string, fn func(ctx context.Context) error, opts ...Option) (err error) {
	if _, err := pluginOf(db); err != nil {
		return err
	}
	r, err := requestFor(gormx.OnSource(db), []string{resource}, opts)
	switch {
	case err != nil:
		return err
	case fn == nil:
		return errNilFunc
	case len(r.also) > 0:
		return errAlso
	case r.traits.Serial || r.sqlDB == nil:
		return fmt.Errorf("%w: session locks need a *sql.DB on SQL Server, PostgreSQL or MySQL", ErrUnsupported)
	case db.DryRun:
		return fn(r.ctx)
	}
	r.session = true
	s := &sessionLock{holder: holder{pool: r.pool, session: true}, request: r}
	defer s.close()
	if err := r.retrying(s.acquire); err != nil {
		return err
	}
	s.announce(r)

	s.outer, _ = r.ctx.Value(sessionLockKey{}).(*sessionLock)
	ctx, lose := context.WithCancelCause(context.WithValue(r.ctx, sessionLockKey{}, s))
	stop, lost := make(chan struct{}), make(chan error, 1)
	go func() { lost <- s.beat(stop, lose) }()
	defer func() {
		close(stop)
		loss := <-lost
		lose(nil)
		if loss == nil {
			loss = s.release()
		}
		if loss != nil {
			err = lock.Wrap(loss, err)
		}
	}()
	if r.ctx.Err() != nil {
		return lock.Canceled(r.ctx)
	}
	return fn(ctx)
}

type sessionLock struct {
	holder
	request *request
	conn    *sql.Conn
	slots   chan struct{} // where it holds a place; see sessionSlots
	closed  atomic.Bool
	// outer is the session lock whose fn asked for this one.
	outer *sessionLock
}

func (s *sessionLock) acquire() error {
	r := s.request
	err := r.observed(func() (bool, error) {
		return r.admit(&s.holder, s.try, s.disconnect)
	})
	if err != nil {
		s.ticket.Leave()
		return err
	}
	s.record(r)
	return nil
}

func (s *sessionLock) try() (engine.Answer, error) {
	if err := s.connect(); err != nil {
		return engine.Answer{}, err
	}
	r := s.request
	ctx, cancel := r.serverContext()
	defer cancel()
	return s.ask(ctx, r, r.on(s.conn), engine.Request{Locks: r.locks, Owner: engine.Connection})
}

func (s *sessionLock) connect() (err error) {
	r := s.request
	slots, err := r.sessionSlots()
	if err != nil {
		return err
	}
	if slots != nil {
		ctx, cancel := r.within(max(r.left(), minPoolWait))
		defer cancel()
		select {
		case slots <- struct{}{}:
			s.slots = slots
		case <-ctx.Done():
			return r.failure(ctx, StagePool, nil)
		}
	}
	if s.conn, err = r.connect(); err == nil {
		r.plugin.holders.Store(s.conn, &s.holder)
	}
	return err
}

// sessionSlots has a place for each connection that session locks may take, and is nil if
// the pool has no limit.
func (p *pool) sessionSlots() (chan struct{}, error) {
	size := p.sqlDB.Stats().MaxOpenConnections
	switch size {
	case 0:
		return nil, nil
	case 1:
		return nil, fmt.Errorf("%w: a session lock would take the pool's only connection; call SetMaxOpenConns with 2 or more", ErrUnsupported)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if cap(p.sessions) != size-1 {
		p.sessions = make(chan struct{}, size-1)
	}
	return p.sessions, nil
}

// disconnect pools the connection only if it is known to hold nothing.
func (s *sessionLock) disconnect(inDoubt bool) {
	if s.conn != nil {
		s.request.plugin.holders.Delete(s.conn)
		if inDoubt {
			discard(s.conn)
		} else {
			_ = s.conn.Close()
		}
	}
	if s.slots != nil {
		<-s.slots
	}
	s.conn, s.slots = nil, nil
}

// beat checks the lock until stop is closed or the lock is lost. It outlasts the caller's
// context, as the lock does.
func (s *sessionLock) beat(stop <-chan struct{}, lose context.CancelCauseFunc) error {
	r := s.request
	ticker := time.NewTicker(r.heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-stop:
			return nil
		case <-ticker.C:
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.ctx), r.heartbeat*9/10)
		// A driver may take its time over a cancelled statement; fn must not wait for that.
		inTime := context.AfterFunc(ctx, func() { lose(s.lost(errHeartbeatLate)) })
		mode, err := r.engine.Held(ctx, r.on(s.conn), engine.Connection, r.locks[0].Key)
		if !inTime() {
			err = errHeartbeatLate
		} else if err == nil && mode == lock.NoLock {
			err = errNotThisSession
		}
		cancel()
		if err != nil {
			lose(s.lost(err))
			return s.lost(err)
		}
	}
}

// release returns ErrLockLost unless the server confirms that the lock was still held.
func (s *sessionLock) release() error {
	r := s.request
	ctx, cancel := cleanupContext(r.ctx)
	defer cancel()
	held, err := r.engine.Release(ctx, r.on(s.conn), engine.Connection, r.locks[0])
	if err == nil && !held {
		err = errNotThisSession
	}
	if err != nil {
		return s.lost(err)
	}
	s.disconnect(false)
	return nil
}

func (s *sessionLock) close() {
	defer s.letGo()
	s.closed.Store(true)
	s.disconnect(true)
}

var (
	errHeartbeatLate  = errors.New("the heartbeat got no answer in time")
	errNotThisSession = errors.New("the session that answered does not hold it")
	errHeldByContext  = errors.New("the context already holds this name as a session lock")
)

func (s *sessionLock) lost(cause error) error {
	return fmt.Errorf("%w: %.200q: %w", ErrLockLost, s.request.locks[0].Name, cause)
}

type sessionLockKey struct{}

// checkSessionLocks refuses a request that would wait for its own caller, in a cycle that
// the server cannot see.
func (r *request) checkSessionLocks() error {
	for s, _ := r.ctx.Value(sessionLockKey{}).(*sessionLock); s != nil; s = s.outer {
		if s.pool != r.pool || s.closed.Load() {
			continue
		}
		for i, l := range r.locks {
			if l.Key == s.request.locks[0].Key {
				return r.refusal(StageQueue, engine.Answer{Code: engine.Deadlock, At: i, Cause: errHeldByContext})
			}
		}
	}
	return nil
}
