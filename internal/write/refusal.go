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

func (r *refusals) listen(a *acquire.Attempt) {
	if len(a.Observers) > 0 {
		a.Observers = append(slices.Clip(a.Observers), r)
	}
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
	if len(a.Locks) == 0 { // observers rely on a request having a name
		a.Locks = []lock.Lock{{Key: lock.Key{Name: s.describe()}}}
	}
	a.Emit(acquire.Event{Kind: acquire.EventWait})
	a.Emit(acquire.Event{Kind: acquire.EventResult, Err: err})
	return err
}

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
