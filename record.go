package applock

import (
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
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
	p, err := pluginOf(db)
	if err != nil {
		return err
	}
	m, err := p.modelOf(db, record)
	switch {
	case err != nil:
		return err
	case m == nil:
		return fmt.Errorf("%w: %T declares no AppLocks", ErrInvalid, record)
	case fn == nil:
		return errNilFunc
	}
	// The model decides the table and, with dbresolver, the source.
	db, r, cancel, err := callOn(gormx.RunScopes(db.Scopes().Session(&gorm.Session{}).Model(record)), nil, opts)
	if err != nil {
		return err
	}
	defer cancel()
	rows := &rowLocks{request: r, exclusiveAs: lock.Mode(r.mode)}
	if err := errors.Join(db.Statement.Parse(record), r.addMarkers(markersOf(db.Statement))); err != nil {
		return err
	}
	delete(db.Statement.Clauses, markersKey)
	reload, err := m.PlanReload(db.Statement, record)
	if err != nil {
		return err
	}
	if db.DryRun {
		return fn(db.Session(&gorm.Session{NewDB: true}))
	}
	if r.joined != nil && !r.traits.Serial {
		// A locking read shows whether the transaction's snapshot is stale.
		reload.Distrust()
		rows.alwaysPin = true
	}

	rows.plan = reload.Plan
	return r.run(rows.enter, func(t *transaction) error {
		tx := t.handle(r, db)
		reader := tx
		if r.joined != nil && r.traits.ReadFixesSnapshot {
			reader = tx.Set(currentReadsKey, true).Session(&gorm.Session{})
		}
		if err := reload.Into(reader, rows.stored); err != nil {
			return rows.explain(err)
		}
		// A new statement, so that even a handle derived from this one has no conditions.
		return fn(tx.Session(&gorm.Session{NewDB: true, Initialized: true}).Session(&gorm.Session{}))
	})
}
