package applock

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txn"
)

// WithAppLock runs fn in a transaction that holds the lock on resource.
//
// It begins the transaction, and commits it if fn returns nil. An error from fn is returned
// unchanged, after a rollback. If db is already in a transaction, fn runs as in a nested
// db.Transaction, and the lock lasts until the outermost commit or rollback.
//
// fn must do all its reads and writes through tx. If db's context ends, nothing is committed, but
// the lock stays until fn returns. A failed statement, a lost connection or the end of your own
// transaction can release the lock earlier. Nothing is committed then either, so keep effects
// outside the database out of fn.
//
// Return every statement's error. Once the server has rolled the transaction back, later statements
// and the call fail. On MySQL and SQLite the plugin can miss a rollback that was caused by SQL sent
// straight to tx.Statement.ConnPool.
func WithAppLock(db *gorm.DB, resource string, fn func(tx *gorm.DB) error, opts ...Option) error {
	return WithAppLocks(db, []string{resource}, fn, opts...)
}

// WithAppLocks runs fn in a transaction that holds the locks on all resources, as [WithAppLock]
// does for one. It takes them in byte order, all or none, so their order and duplicates do not
// matter.
func WithAppLocks(db *gorm.DB, resources []string, fn func(tx *gorm.DB) error, opts ...Option) error {
	c, err := newCall(db, resources, opts, callKind{})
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
	_, err = txn.Run(c.Attempt, c.db, txn.Enter, func(tx *gorm.DB, _ []lock.Lock) error { return fn(tx) })
	return err
}
