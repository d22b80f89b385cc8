package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/txn"
)

// Acquire locks resources in the open transaction tx, until it ends. It takes them in byte order,
// all or none. Call it before the transaction reads anything. Outside a transaction it returns
// [ErrNoTransaction].
//
// After [ErrTimeout] the transaction is still usable. After [ErrDeadlock] you must roll it back.
//
// A rollback to a savepoint may release the locks that were taken after it; request them again. A
// nested [WithAppLock] locks before its savepoint, so its lock stays even if it fails.
func Acquire(tx *gorm.DB, resources []string, opts ...Option) error {
	c, err := newCall(tx, resources, opts, callKind{releasable: true})
	switch {
	case err != nil:
		return err
	case len(c.Locks) == 0:
		return errNoNames
	case tx.DryRun:
		return nil
	case c.Joined == nil:
		return fmt.Errorf("%w: Acquire needs one; use WithAppLocks", ErrNoTransaction)
	}
	_, err = txn.Enter(c.Attempt)
	return err
}

// Release undoes one [Acquire] before the transaction ends. Locks are counted, and keep their
// strongest mode until the last release. If there is no Acquire to undo, as for the lock of a
// [WithAppLock] or a statement, it returns [ErrNotHeld].
//
// Only SQL Server can do this. Other databases return [ErrUnsupported].
func Release(tx *gorm.DB, resource string, opts ...Option) error {
	c, err := callInTransaction(tx, resource, opts)
	if err != nil || tx.DryRun {
		return err
	}
	return txn.Release(c.Attempt)
}

// Held returns the mode in which the open transaction tx holds resource, or [NoLock]. The database
// may have taken a stronger mode than you requested. Held tells names apart even on SQLite, where
// all names share one lock.
func Held(tx *gorm.DB, resource string, opts ...Option) (Mode, error) {
	c, err := callInTransaction(tx, resource, opts)
	if err != nil || tx.DryRun {
		return NoLock, err
	}
	mode, err := txn.Held(c.Attempt)
	return Mode(mode), err
}

// callInTransaction prepares a call about one name in an open transaction.
func callInTransaction(tx *gorm.DB, resource string, opts []Option) (call, error) {
	c, err := newCall(tx, []string{resource}, opts, callKind{})
	switch {
	case err != nil:
	case c.hasAlso:
		err = errAlso
	case tx.DryRun:
	case c.Joined == nil:
		err = ErrNoTransaction
	default:
		err = gormx.CheckTx(c.Joined)
	}
	return c, err
}
