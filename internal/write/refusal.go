package write

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

// refusals is an observer that remembers the last failed request of a statement, so that the
// others hear of each refusal once.
type refusals struct{ last error }

// listen returns the attempt with r among its observers, if it has any.
func (r *refusals) listen(a *acquire.Attempt) *acquire.Attempt {
	if len(a.Observers) == 0 {
		return a
	}
	request := a.Request
	request.Observers = append(slices.Clip(a.Observers), r)
	return a.For(request)
}

// Observe implements acquire.Observer.
func (r *refusals) Observe(_ context.Context, e acquire.Event) {
	if e.Kind == acquire.EventResult {
		r.last = e.Err
	}
}

// refuse tells the observers of a statement that is refused before it gets to a request, and returns err.
func (s *statement) refuse(db *gorm.DB, err error) error {
	if !isRefusal(err) || errors.Is(err, s.refusals.last) {
		return err
	}
	if errors.Is(err, lock.ErrTooManyLocks) && s.model != nil {
		err = fmt.Errorf("%w; narrow this %s of %s, or use LockInBatches or SkipModelLocks", err, s.kind, s.stmt.Schema.Name)
	}
	a, _ := s.locker.attemptFor(db, nil)
	locks := a.Locks
	if len(locks) == 0 { // observers rely on a request having a name
		locks = []lock.Lock{{Key: lock.Key{Name: s.describe()}}}
	}
	a.EmitFor(acquire.Event{Kind: acquire.EventWait, Locks: locks})
	a.EmitFor(acquire.Event{Kind: acquire.EventResult, Locks: locks, Err: err})
	return err
}

// fail gives the statement err, if that is not nil.
func (s *statement) fail(db *gorm.DB, err error) { _ = db.AddError(s.refuse(db, err)) }

// isRefusal reports whether the plugin does not accept a statement, however often it is tried.
func isRefusal(err error) bool {
	return errors.Is(err, lock.ErrUnsupported) || errors.Is(err, lock.ErrTooManyLocks) || errors.Is(err, lock.ErrInvalid) || errors.Is(err, lock.ErrLockOrder)
}

// describe stands for the names of a statement that has none: a template, or else its table.
func (s *statement) describe() string {
	if s.model != nil {
		return s.model.FirstTemplate()
	}
	return s.stmt.Table
}
