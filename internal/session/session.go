// Package session holds locks that span transactions, on a connection of their own, and checks
// them with a heartbeat.
package session

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Locker takes a plugin's session locks. The zero value is ready.
type Locker struct {
	mu sync.Mutex
	// permits has, for each pool, room for the connections that session locks may take.
	permits map[*acquire.Pool]chan struct{}
}

// Check refuses a route that cannot hold session locks.
func Check(r acquire.Route) error {
	if !engine.Is[engine.Server](r.Engine) || r.DB == nil {
		return fmt.Errorf("%w: session locks need a *sql.DB on SQL Server, PostgreSQL or MySQL", lock.ErrUnsupported)
	}
	return nil
}

type sessionLock struct {
	*acquire.Holder
	attempt *acquire.Attempt
	server  engine.Server
	conn    *sql.Conn
	permit  chan struct{}
}

// Run calls fn while it holds the attempt's one lock, on a route that passed Check.
func (l *Locker) Run(a *acquire.Attempt, fn func(ctx context.Context) error) (err error) {
	s := &sessionLock{attempt: a, server: a.Engine.(engine.Server)}
	defer s.close()
	if err := a.Retry(func(a *acquire.Attempt) error { return s.acquire(l, a) }); err != nil {
		return err
	}
	s.Record(&a.Request)
	s.EmitHold(a)

	ctx, lose := context.WithCancelCause(acquire.WithHolder(a.Ctx, s.Holder))
	stop, lost := make(chan struct{}), make(chan error, 1)
	go func() { lost <- s.heartbeat(stop, lose) }()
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
	if err := lock.Canceled(a.Ctx); err != nil {
		return err
	}
	return fn(ctx)
}

func (s *sessionLock) acquire(l *Locker, a *acquire.Attempt) error {
	s.Holder = acquire.NewHolder(a, func() bool { return true })
	err := s.Admit(a, func(locks []lock.Lock) (_ engine.Answer, err error) {
		if s.permit, err = l.takePermit(a); err != nil {
			return engine.Answer{}, err
		}
		if s.conn, err = a.Connect(); err != nil {
			return engine.Answer{}, err
		}
		ctx, cancel := a.ServerContext()
		defer cancel()
		return s.Ask(ctx, a, a.On(s.conn), engine.Request{Locks: locks})
	}, s.disconnect)
	if err != nil {
		s.End()
	}
	return err
}

// takePermit leaves one connection of the pool for the holders' work. It returns where to give
// the permit back, or nil if the pool has no limit.
func (l *Locker) takePermit(a *acquire.Attempt) (chan struct{}, error) {
	size := a.DB.Stats().MaxOpenConnections
	switch size {
	case 0:
		return nil, nil
	case 1:
		return nil, fmt.Errorf("%w: a session lock would take the pool's only connection; call SetMaxOpenConns with 2 or more", lock.ErrUnsupported)
	}
	l.mu.Lock()
	if l.permits == nil {
		l.permits = map[*acquire.Pool]chan struct{}{}
	}
	if cap(l.permits[a.Pool]) != size-1 {
		l.permits[a.Pool] = make(chan struct{}, size-1)
	}
	permits := l.permits[a.Pool]
	l.mu.Unlock()

	ctx, cancel := a.PoolContext()
	defer cancel()
	select {
	case permits <- struct{}{}:
		return permits, nil
	case <-ctx.Done():
		return nil, a.Failure(ctx, acquire.StagePool, nil)
	}
}

// disconnect pools the connection only if it is known to hold nothing.
func (s *sessionLock) disconnect(inDoubt bool) {
	if s.conn != nil && inDoubt {
		acquire.Discard(s.conn)
	} else if s.conn != nil {
		_ = s.conn.Close()
	}
	if s.permit != nil {
		<-s.permit
	}
	s.conn, s.permit = nil, nil
}

// heartbeat checks the lock until stop is closed or the lock is lost. It outlasts the caller's
// context, as the lock does.
func (s *sessionLock) heartbeat(stop <-chan struct{}, lose context.CancelCauseFunc) error {
	a := s.attempt
	ticker := time.NewTicker(a.Heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-stop:
			return nil
		case <-ticker.C:
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(a.Ctx), a.Heartbeat*9/10)
		// A driver may take its time over a cancelled statement; fn must not wait for that.
		inTime := context.AfterFunc(ctx, func() { lose(s.lost(errHeartbeatLate)) })
		mode, err := s.server.Held(ctx, a.On(s.conn), engine.Session, a.Locks[0].Key)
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
	ctx, cancel := acquire.CleanupContext(s.attempt.Ctx)
	defer cancel()
	held, err := s.server.ReleaseSession(ctx, s.attempt.On(s.conn), s.attempt.Locks[0])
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
	defer s.End()
	s.disconnect(true)
}

var (
	errHeartbeatLate  = errors.New("the heartbeat got no answer in time")
	errNotThisSession = errors.New("the session that answered does not hold it")
)

func (s *sessionLock) lost(cause error) error {
	return fmt.Errorf("%w: %.200q: %w", lock.ErrLockLost, s.attempt.Locks[0].Name, cause)
}
