package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/write"
)

// LockInBatches is FindInBatches with locks, for backfills and other work on more rows than
// [MaxLocks] allows in one transaction. dest is a &[]T of a model that declares its [Template] names.
//
// It walks the rows that match db's conditions in the order of their primary key, size at a time.
// Each batch is one transaction: it locks the rows' names, reloads the rows into dest, drops those
// that no longer match, and runs fn unless none is left. So if fn makes a row stop matching, two
// walkers never do it twice. An error ends the walk, and the batches before it stay committed.
//
// The options apply to each batch. A [Mode] among them replaces that of the templates that are Exclusive.
// If db is in a transaction, the names of all batches add up in it.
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

// LockInBatches runs fn on each batch of the matching rows, under their names; see [LockInBatches].
func (db *DB) LockInBatches(dest any, size int, fn func(tx *gorm.DB) error, opts ...Option) error {
	return LockInBatches(db.gormDB, dest, size, fn, opts...)
}
