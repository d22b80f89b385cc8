package txn

import (
	"cmp"
	"context"
	"errors"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

// Entered is a transaction with the result of its request. After a failure it has only the result.
type Entered struct {
	*Transaction
	acquire.Result
}

// Enter takes the attempt's locks in the caller's transaction or, if there is none, in a new one,
// which the caller must then end.
func Enter(a *acquire.Attempt) (Entered, error) {
	if a.Joined == nil {
		return begin(a)
	}
	t, err := Join(a)
	if err != nil {
		return Entered{}, err
	}
	result, err := t.Acquire(a)
	return Entered{t, result}, err
}

// Func runs under the locks that were taken.
type Func func(tx *gorm.DB, taken []lock.Lock) error

// Run calls fn, with db moved into the transaction that enter gives, and ends what it began. It
// returns the result of the last request.
func Run(a *acquire.Attempt, db *gorm.DB, enter func(*acquire.Attempt) (Entered, error), fn Func) (last acquire.Result, _ error) {
	a, cancel := a.Limited()
	defer cancel()
	err := a.Retry(func(a *acquire.Attempt) (final bool, _ error) {
		t, err := enter(a)
		last = t.Result
		if err != nil {
			return a.Try && t.Busy, err
		}
		protected := func() error { return t.protect(a, db, fn) }
		if a.Joined == nil {
			return t.commitAfter(protected)
		}
		if a.Binds() {
			own, err := t.calls.start(a, t.Taken)
			if err != nil {
				last.Busy = errors.Is(err, lock.ErrTimeout)
				return true, err
			}
			defer t.calls.end(own)
			a = a.Within(acquire.NewBudget(context.WithValue(a.Ctx, callKey{}, own), a.Timeout))
		}
		if a.Config.DisableNestedTransaction {
			return true, protected()
		}
		return true, t.Savepoint(a, protected)
	})
	return last, err
}

// protect calls fn, and returns why its work must not be committed, if so.
func (t Entered) protect(a *acquire.Attempt, db *gorm.DB, fn Func) error {
	defer t.SetInherited(t.SetInherited(&a.Inherited))
	if err := lock.Canceled(a.Ctx); err != nil {
		return err
	}
	tx := db.WithContext(a.Ctx)
	if a.Joined == nil {
		tx.Statement.ConnPool = t.ConnPool(a)
	}
	t.Bind(a, tx.Statement)
	ctx := tx.Statement.Context
	if err := fn(tx, t.Taken); err != nil {
		return a.Engine.Explain(err)
	}
	return cmp.Or(lock.Canceled(a.Ctx), t.Verify(), checkNested(ctx, t.Transaction))
}

// commitAfter commits if fn returns nil, and otherwise rolls back. final says that fn has ended the
// transaction itself, and so may have committed.
func (t *Transaction) commitAfter(fn func() error) (final bool, _ error) {
	committing := false
	defer func() {
		if !committing {
			final = !t.Rollback()
		}
	}()
	if err := fn(); err != nil {
		return false, err
	}
	committing = true
	return false, t.Commit()
}
