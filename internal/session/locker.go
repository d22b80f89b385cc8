// Package session holds locks that span transactions. They share a few connections of the pool,
// each with one heartbeat, or else are leases in the lock table.
package session

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

// Locker takes a plugin's session locks. The zero value is ready.
type Locker struct {
	pools sync.Map // *acquire.Pool to *pool
}

// Check refuses a route that cannot hold session locks.
func Check(r acquire.Route) error {
	if r.DB == nil {
		return fmt.Errorf("%w: session locks need a *sql.DB, which another plugin hides", lock.ErrUnsupported)
	} else if r.Engine.Leases() != nil {
		return nil
	}
	_, err := r.Engine.Sessions()
	return err
}

// Lock takes the attempt's one lock, on a route that passed Check. The handle outlasts the
// attempt's context.
func (l *Locker) Lock(a *acquire.Attempt) (*Handle, acquire.Result, error) {
	return l.lock(a, settings{})
}

// Run calls fn while it holds the attempt's one lock, on a route that passed Check.
func (l *Locker) Run(a *acquire.Attempt, fn func(ctx context.Context) error) error {
	h, _, err := l.lock(a, settings{scoped: true})
	if err != nil {
		return err
	}
	return h.run(fn)
}

type settings struct {
	// scoped says that the lock is for one function: its context ends with the caller's, and after
	// a loss this process's other callers stay queued until the function returns.
	scoped bool
	// stepTimeout, if set, replaces the timeout for each exchange with the server, so that a wait
	// without end notices a silent one.
	stepTimeout time.Duration
}

func (l *Locker) lock(a *acquire.Attempt, s settings) (h *Handle, last acquire.Result, err error) {
	known, ok := l.pools.Load(a.Pool)
	if !ok {
		server, _ := a.Engine.Sessions() // which Check has seen
		known, _ = l.pools.LoadOrStore(a.Pool, &pool{Pool: a.Pool, server: server, renewer: newRenewer(a.Engine.Leases()), opening: make(chan struct{}, 1)})
	}
	err = a.Retry(func(a *acquire.Attempt) (final bool, err error) {
		r := &request{settings: s, pool: known.(*pool), attempt: a, holder: acquire.NewHolder(a, func() bool { return true })}
		h, last, err = r.admit()
		return a.Try && last.Busy, err
	})
	return h, last, err
}
