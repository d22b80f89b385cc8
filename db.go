package applock

import (
	"context"

	"gorm.io/gorm"
)

// gormDB keeps the embedded field from hiding gorm.DB's DB method.
type gormDB = gorm.DB

// DB is a *gorm.DB that also has this package's functions as methods. Make one with [Wrap]. GORM's
// own methods, such as Where, return a plain *gorm.DB; pass that to the package's functions.
type DB struct{ *gormDB }

// Wrap returns db with this package's functions as methods. The plugin must be registered on db.
func Wrap(db *gorm.DB) *DB { return &DB{db} }

// Unwrap returns the plain *gorm.DB, for the functions that take one.
func (db *DB) Unwrap() *gorm.DB { return db.gormDB }

// WithContext returns a DB that uses ctx, as gorm.DB's WithContext does.
func (db *DB) WithContext(ctx context.Context) *DB { return Wrap(db.gormDB.WithContext(ctx)) }

// WithAppLock runs fn in a transaction that holds the lock on resource. See [WithAppLock].
func (db *DB) WithAppLock(resource string, fn func(tx *gorm.DB) error, opts ...Option) error {
	return WithAppLock(db.gormDB, resource, fn, opts...)
}

// WithAppLocks runs fn in a transaction that holds the locks on all resources. See [WithAppLocks].
func (db *DB) WithAppLocks(resources []string, fn func(tx *gorm.DB) error, opts ...Option) error {
	return WithAppLocks(db.gormDB, resources, fn, opts...)
}

// WithRecordLock locks record's names, reloads it, and runs fn in that transaction. See
// [WithRecordLock].
func (db *DB) WithRecordLock(record any, fn func(tx *gorm.DB) error, opts ...Option) error {
	return WithRecordLock(db.gormDB, record, fn, opts...)
}

// WithSessionLock runs fn while it holds the lock on resource outside any transaction. See
// [WithSessionLock].
func (db *DB) WithSessionLock(resource string, fn func(ctx context.Context) error, opts ...Option) error {
	return WithSessionLock(db.gormDB, resource, fn, opts...)
}

// Acquire locks resources until db's open transaction ends. See [Acquire].
func (db *DB) Acquire(resources []string, opts ...Option) error {
	return Acquire(db.gormDB, resources, opts...)
}

// Release undoes one Acquire before the transaction ends, on SQL Server only. See [Release].
func (db *DB) Release(resource string, opts ...Option) error {
	return Release(db.gormDB, resource, opts...)
}

// Held returns the mode in which db's transaction holds resource, or [NoLock]. See [Held].
func (db *DB) Held(resource string, opts ...Option) (Mode, error) {
	return Held(db.gormDB, resource, opts...)
}

// Inspect lists the holders and waiters of each resource, or of every lock if none is given. See
// [Inspect].
func (db *DB) Inspect(resources ...string) ([]LockInfo, error) {
	return Inspect(db.gormDB, resources...)
}

// NamesOf returns the lock names that a model's templates give for record. See [NamesOf].
func (db *DB) NamesOf(record any) ([]string, error) { return NamesOf(db.gormDB, record) }

// Check verifies the plugin, the models' templates and the server's locks, for use at start-up. See
// [Check].
func (db *DB) Check(models ...any) error { return Check(db.gormDB, models...) }
