// Package acquire is the one path by which locks are taken: a [Request] goes along a [Route],
// within a [Budget], through the local queue to the engine. It also keeps the record of who
// holds what, and tells the observers.
package acquire

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Options are what the root package's options set.
type Options struct {
	Principal    string
	Timeout      time.Duration
	Heartbeat    time.Duration
	Retries      int
	Isolation    sql.IsolationLevel
	Semaphore    Semaphore
	SingleWriter bool
	// JoinContext and BindContext put each transaction in its context.
	JoinContext bool
	BindContext func(context.Context, *gorm.DB) context.Context
	Inherited
	// NewError makes the public error for a refusal.
	NewError func(Refusal) error
}

// Semaphore makes a request for Name one for any of its slots. The zero value is none.
type Semaphore struct {
	Name  string
	Slots int
}

// Inherited are the options that also govern the requests made inside a call's fn.
type Inherited struct {
	MaxLocks   int
	AllowStale bool
	Strict     bool
	Announce   bool
	Observers  []Observer
	Intercepts []func(context.Context, []lock.Lock) error
}

// Request is the locks that one call requests, and how. It is never changed.
type Request struct {
	Options
	// Locks are sorted and distinct.
	Locks []lock.Lock
	// Witness is one more lock, if any, for a Fence. No observer hears of it.
	Witness []lock.Lock
	Owner   engine.Owner
	// Releasable marks an Acquire, which Release can undo.
	Releasable bool
	// Try marks a call that reports a busy name as no error, and so does not retry it.
	Try bool
	// candidates are Locks in the caller's order, if only up to limit of them are wanted.
	candidates []lock.Lock
	limit      int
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
	return r, r.checkSemaphore()
}

// checkSemaphore also keeps the slots from applying to names that are added later, such as a model's.
func (r Request) checkSemaphore() error {
	switch s := r.Semaphore; {
	case s.Slots == 0:
		return nil
	case len(r.Locks) != 1 || r.Locks[0].Name != s.Name || r.Locks[0].Mode != lock.Exclusive:
		return ErrSlotsNeedOneName
	case s.Slots > r.MaxLocks:
		return fmt.Errorf("%w: Slots(%d) asks the server about %[2]d names, and MaxLocks is %d", lock.ErrTooManyLocks, s.Slots, r.MaxLocks)
	}
	return nil
}

// ErrSlotsNeedOneName is the error for Slots anywhere else.
var ErrSlotsNeedOneName = fmt.Errorf("%w: Slots belongs on a call for one name in Exclusive mode, with no Also and no model locks", lock.ErrInvalid)

// CheckCount refuses more names than MaxLocks.
func (o Inherited) CheckCount(names int) error {
	if names <= o.MaxLocks {
		return nil
	}
	return fmt.Errorf("%w: the transaction would hold %d names and MaxLocks is %d; lock a name that stands for them all, "+
		"or write models under SkipModelLocks", lock.ErrTooManyLocks, names, o.MaxLocks)
}

// Binds reports whether a transaction travels in its context.
func (o Options) Binds() bool { return o.JoinContext || o.BindContext != nil }
