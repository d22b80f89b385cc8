package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/write"
)

// WithRecordLock is the safe read-modify-write: it locks the names that record's model
// declares, reloads record by its primary key, and runs fn as [WithAppLock] does. record
// is a &T or a &[]T.
//
// Every try reloads into fresh values, keeping the slice's order and clearing
// associations unless db preloads them. db's conditions apply to the reload and do not
// reach tx. A missing row is gorm.ErrRecordNotFound, and so is one whose stored template
// fields differ from non-zero ones passed in, such as another tenant's.
//
// A [Mode] among the options replaces that of the templates that are Exclusive.
func WithRecordLock(db *gorm.DB, record any, fn func(tx *gorm.DB) error, opts ...Option) error {
	c, m, err := callOnRecords(db, record, fn, opts)
	if err != nil {
		return err
	}
	defer c.limit()()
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
	c, err := newCall(gormx.RunScopes(db.Scopes().Session(&gorm.Session{}).Model(record)), nil, opts)
	return c, m, err
}
