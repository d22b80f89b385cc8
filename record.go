package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/write"
)

// WithRecordLock makes a read-modify-write safe. It locks the [Template] names of record, reloads
// record by its primary key, and runs fn as [WithAppLock] does. record is a &T or a &[]T.
//
// Each attempt reloads it, keeps the slice's order, and clears associations unless db preloads
// them. db's conditions apply to the reload, but not to tx. A missing row is
// gorm.ErrRecordNotFound. So is a row that differs from record in a non-zero template field, such
// as another tenant's row.
//
// A [Mode] among the options replaces that of the Exclusive templates.
//
// The reload bypasses a plugin that caches queries, or returns [ErrUnsupported]. The reads in fn
// still use the cache.
func WithRecordLock(db *gorm.DB, record any, fn func(tx *gorm.DB) error, opts ...Option) error {
	c, m, err := callOnRecords(db, record, fn, opts)
	if err != nil {
		return err
	}
	return write.WithRecords(c.Attempt, c.db, m, record, lock.Mode(c.mode), fn)
}

// callOnRecords prepares a call that locks the names of a model's rows, and reloads them.
func callOnRecords(db *gorm.DB, record any, fn func(*gorm.DB) error, opts []Option) (call, *model.Model, error) {
	p, err := pluginOf(db)
	if err != nil {
		return call{}, nil, err
	}
	m, err := p.locker.Models.OfRecord(db, record)
	switch {
	case err != nil:
		return call{}, nil, err
	case m == nil:
		return call{}, nil, fmt.Errorf("%w: %T declares no AppLocks", ErrInvalid, record)
	case fn == nil:
		return call{}, nil, errNilFunc
	}
	// The model and the scopes decide the table and, with dbresolver, the source.
	c, err := newCall(gormx.RunScopes(db.Scopes().Session(&gorm.Session{}).Model(record)), nil, opts, callKind{})
	return c, m, err
}
