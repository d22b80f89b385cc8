package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/write"
)

// LockInBatches is like GORM's FindInBatches, but locks each batch. Use it for backfills and other
// work that needs more names than [MaxLocks] allows in one transaction. dest is a &[]T of a model
// that declares [Template] names.
//
// It visits the rows that match db's conditions in primary-key order, size at a time. Each batch is
// one transaction: it locks the rows' names, reloads the rows into dest, drops those that no longer
// match, and runs fn if any are left. So if fn makes a row stop matching, two concurrent calls
// never process it twice. An error stops the call, and earlier batches stay committed.
//
// The options apply to each batch. A [Mode] among them replaces that of the Exclusive templates. If
// db is in a transaction, the names of all batches count towards its MaxLocks.
func LockInBatches(db *gorm.DB, dest any, size int, fn func(tx *gorm.DB) error, opts ...Option) error {
	if size < 1 {
		return fmt.Errorf("%w: the size of a batch is %d, and must be at least 1", ErrInvalid, size)
	}
	c, m, err := callOnRecords(db, dest, fn, opts)
	if err != nil {
		return err
	}
	return write.InBatches(c.Attempt, c.db, m, dest, size, lock.Mode(c.mode), fn)
}

// LockInBatches runs fn on each batch of the matching rows, in a transaction that holds their
// locks. See [LockInBatches].
func (db *DB) LockInBatches(dest any, size int, fn func(tx *gorm.DB) error, opts ...Option) error {
	return LockInBatches(db.gormDB, dest, size, fn, opts...)
}
