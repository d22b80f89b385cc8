// Package acquire is the one path by which locks are taken: a [Request] goes along a [Route],
// within a [Budget], through the local queue to the engine. It also keeps the record of who
// holds what, and tells the observers.
package acquire

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Options are what the root package's options set.
type Options struct {
	Principal string
	Timeout   time.Duration
	Heartbeat time.Duration
	Retries   int
	Isolation sql.IsolationLevel
	Inherited
	// NewError makes the public error for a refusal.
	NewError func(Refusal) error
}

// Inherited are the options that also govern the requests made inside a call's fn.
type Inherited struct {
	MaxLocks   int
	AllowStale bool
	Strict     bool
	Observers  []Observer
	Intercepts []func(context.Context, []lock.Lock) error
}

// Request is the locks that one call requests, and how. It is never changed.
type Request struct {
	Options
	// Locks are sorted and distinct.
	Locks []lock.Lock
	Owner engine.Owner
	// Releasable marks an Acquire, which Release can undo.
	Releasable bool
}

// With returns the same request for other locks, or why they cannot be sent. It sorts them in place.
func (r Request) With(locks []lock.Lock) (Request, error) {
	r.Locks = lock.Normalize(locks)
	if err := r.CheckCount(len(r.Locks)); err != nil {
		return r, err
	}
	for _, l := range r.Locks {
		if err := lock.CheckName(l.Name); err != nil {
			return r, err
		}
	}
	return r, nil
}

// CheckCount refuses more names than MaxLocks.
func (o Inherited) CheckCount(names int) error {
	if names <= o.MaxLocks {
		return nil
	}
	return fmt.Errorf("%w: the transaction would hold %d names and MaxLocks is %d; lock a name that stands for them all, "+
		"or write models under SkipModelLocks", lock.ErrTooManyLocks, names, o.MaxLocks)
}
