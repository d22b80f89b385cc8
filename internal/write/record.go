package write

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// WithRecords locks the names of a record or slice, reloads it through db, and runs fn. mode
// replaces the templates' Exclusive. db must be the call's own copy.
func WithRecords(a *acquire.Attempt, db *gorm.DB, m *model.Model, record any, mode lock.Mode, fn func(tx *gorm.DB) error) error {
	a, err := takeScopes(a, db, record)
	if err != nil {
		return err
	}
	reload, err := m.PlanReload(db.Statement, record)
	if err != nil {
		return err
	}
	if db.DryRun {
		return fn(db.Session(&gorm.Session{NewDB: true}))
	}
	rows := reloadLocks(a, reload.Plan, mode)
	_, err = txn.Run(a, db, rows.enter, func(tx *gorm.DB, _ []lock.Lock) error {
		if err := rows.reloading(tx, func(db *gorm.DB) error { return reload.Into(a.Engine, db, rows.stored.Rows) }); err != nil {
			return err
		}
		return fn(gormx.Reset(tx))
	})
	return err
}

// takeScopes moves db's Lock scopes into the request.
func takeScopes(a *acquire.Attempt, db *gorm.DB, record any) (*acquire.Attempt, error) {
	if err := db.Statement.Parse(record); err != nil {
		return nil, err
	}
	r, err := withScopes(a.Request, a.Route, db.Statement, nil)
	delete(db.Statement.Clauses, scopesKey)
	return a.For(r), err
}

func reloadLocks(a *acquire.Attempt, plan *model.Plan, mode lock.Mode) *rowLocks {
	rows := &rowLocks{named: a.Locks, plan: plan, exclusiveAs: mode}
	if a.Joined != nil && !a.Traits.OneLock {
		// A locking read shows whether the transaction's snapshot is stale.
		plan.Distrust(a.Traits.VerifyLocksRows)
		rows.alwaysPin = true
	}
	return rows
}
