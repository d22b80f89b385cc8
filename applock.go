package applock

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/txn"
)

// WithAppLock runs fn in a transaction that holds the lock on resource.
//
// It begins the transaction, and commits it if fn returns nil. If db is already in one,
// it joins it as a nested db.Transaction would, and the lock lasts until the outermost
// commit or rollback. An error from fn comes back as it is, after a rollback.
//
// fn must do all its reads and writes through tx. db's context is the budget for the
// whole operation: once it ends nothing is committed, but the lock stays until fn returns.
// A failed statement, a lost connection or the end of a caller's transaction can free it
// earlier, and then too nothing is committed, so keep effects outside the database out of fn.
func WithAppLock(db *gorm.DB, resource string, fn func(tx *gorm.DB) error, opts ...Option) error {
	return WithAppLocks(db, []string{resource}, fn, opts...)
}

// WithAppLocks is [WithAppLock] for several names. They are de-duplicated and taken in
// byte order, all or none, so the order of resources does not matter.
func WithAppLocks(db *gorm.DB, resources []string, fn func(tx *gorm.DB) error, opts ...Option) error {
	c, err := newCall(db, resources, opts)
	switch {
	case err != nil:
		return err
	case fn == nil:
		return errNilFunc
	case len(c.Locks) == 0:
		return errNoNames
	case db.DryRun:
		return fn(c.db)
	}
	defer c.limit()()
	return txn.Run(c.Attempt, c.db, txn.Enter, fn)
}
