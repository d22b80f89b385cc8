package applock

import (
	"context"

	"gorm.io/gorm"
)

// gormDB keeps the embedded field from hiding gorm.DB's DB method.
type gormDB = gorm.DB

// DB is a *gorm.DB that has this package's functions as methods.
type DB struct{ *gormDB }

// Wrap adds the methods to db, on which the plugin must be registered.
func Wrap(db *gorm.DB) *DB { return &DB{db} }

// WithContext is gorm.DB's, but keeps the methods.
func (db *DB) WithContext(ctx context.Context) *DB { return Wrap(db.gormDB.WithContext(ctx)) }

// WithAppLock calls [WithAppLock].
func (db *DB) WithAppLock(resource string, fn func(tx *gorm.DB) error, opts ...Option) error {
	return WithAppLock(db.gormDB, resource, fn, opts...)
}

// WithAppLocks calls [WithAppLocks].
func (db *DB) WithAppLocks(resources []string, fn func(tx *gorm.DB) error, opts ...Option) error {
	return WithAppLocks(db.gormDB, resources, fn, opts...)
}

// WithRecordLock calls [WithRecordLock].
func (db *DB) WithRecordLock(record any, fn func(tx *gorm.DB) error, opts ...Option) error {
	return WithRecordLock(db.gormDB, record, fn, opts...)
}

// WithSessionLock calls [WithSessionLock].
func (db *DB) WithSessionLock(resource string, fn func(ctx context.Context) error, opts ...Option) error {
	return WithSessionLock(db.gormDB, resource, fn, opts...)
}

// Acquire calls [Acquire].
func (db *DB) Acquire(resources []string, opts ...Option) error {
	return Acquire(db.gormDB, resources, opts...)
}

// Release calls [Release].
func (db *DB) Release(resource string, opts ...Option) error {
	return Release(db.gormDB, resource, opts...)
}

// Held calls [Held].
func (db *DB) Held(resource string, opts ...Option) (Mode, error) {
	return Held(db.gormDB, resource, opts...)
}

// Inspect lists who holds and who awaits each resource or, with none, every lock. See [Inspect].
func (db *DB) Inspect(resources ...string) ([]LockInfo, error) {
	return Inspect(db.gormDB, resources...)
}

// NamesOf calls [NamesOf].
func (db *DB) NamesOf(record any) ([]string, error) { return NamesOf(db.gormDB, record) }

// Check calls [Check].
func (db *DB) Check(models ...any) error { return Check(db.gormDB, models...) }
