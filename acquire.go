package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// Acquire takes locks in a transaction that the caller owns, sorted and all or none.
// They last until it ends. Call it before the transaction reads anything.
//
// After [ErrTimeout] the transaction is still usable; after [ErrDeadlock] the caller
// must roll it back.
func Acquire(tx *gorm.DB, resources []string, opts ...Option) error {
	r, err := requestFor(tx, resources, opts)
	switch {
	case err != nil:
		return err
	case len(r.named) == 0:
		return errNoNames
	case tx.DryRun:
		return nil
	case r.joined == nil:
		return fmt.Errorf("%w: Acquire needs one; use WithAppLocks", ErrNoTransaction)
	}
	r.releasable = true
	_, err = r.enter()
	return err
}

// Release undoes one [Acquire] before the transaction ends. Locks are counted, and keep
// their strongest mode until the last is released. The lock of a [WithAppLock] or a
// statement cannot be released.
//
// Only SQL Server can do this; elsewhere it is [ErrUnsupported].
func Release(tx *gorm.DB, resource string, opts ...Option) error {
	r, l, err := oneLock(tx, resource, opts)
	if err != nil || tx.DryRun {
		return err
	}
	if !r.traits.ReleasesEarly {
		return fmt.Errorf("%w: %s holds a lock until its transaction ends", ErrUnsupported, tx.Name())
	}
	t, err := r.join()
	if err != nil {
		return err
	}
	if g, _ := t.grantOf(l.Key); g.protects && g.acquired == 0 {
		return fmt.Errorf("%w by an Acquire: %.200q protects a function or statement until the transaction ends", ErrNotHeld, resource)
	} else if g.protects {
		// A savepoint may have undone the Acquire, so the server's count could be the last.
		t.released(l.Key)
		return nil
	}
	held, err := r.engine.Release(r.ctx, r.on(t.tx), engine.Transaction, l)
	if err != nil {
		return err
	}
	if !held {
		return fmt.Errorf("%w: %.200q", ErrNotHeld, resource)
	}
	t.released(l.Key)
	return nil
}

// Held returns the mode in which the transaction holds resource, or [NoLock]. That is
// the mode that the engine took, which may be stronger than the one requested. It
// answers by name on SQLite too.
func Held(tx *gorm.DB, resource string, opts ...Option) (Mode, error) {
	r, l, err := oneLock(tx, resource, opts)
	if err != nil || tx.DryRun {
		return NoLock, err
	}
	if !r.traits.Serial {
		mode, err := r.engine.Held(r.ctx, r.on(r.joined), engine.Transaction, l.Key)
		return Mode(mode), err
	}
	t, err := r.join()
	if err != nil {
		return NoLock, err
	}
	if g, held := t.grantOf(l.Key); held {
		return Mode(r.engine.Effective(g.mode)), nil
	}
	return NoLock, nil
}

// oneLock prepares a call about one name in an open transaction.
func oneLock(tx *gorm.DB, resource string, opts []Option) (*request, lock.Lock, error) {
	r, err := requestFor(tx, []string{resource}, opts)
	switch {
	case err != nil:
		return nil, lock.Lock{}, err
	case len(r.also) > 0:
		err = errAlso
	case tx.DryRun:
	case r.joined == nil:
		err = ErrNoTransaction
	default:
		err = gormx.CheckTx(r.joined)
	}
	return r, r.named[0], err
}

var errAlso = fmt.Errorf("%w: this call takes one name, and no Also", ErrInvalid)
