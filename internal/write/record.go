package write

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// WithRecords locks the names of a record or slice, reloads it through db, and runs fn. mode
// replaces the templates' Exclusive. db must be the call's own copy.
func WithRecords(a *acquire.Attempt, db *gorm.DB, m *model.Model, record any, mode lock.Mode, fn func(tx *gorm.DB) error) (err error) {
	if err := db.Statement.Parse(record); err != nil {
		return err
	}
	if a.Request, err = withScopes(a.Request, db.Statement, nil); err != nil {
		return err
	}
	delete(db.Statement.Clauses, scopesKey)
	reload, err := m.PlanReload(db.Statement, record)
	if err != nil {
		return err
	}
	if db.DryRun {
		return fn(db.Session(&gorm.Session{NewDB: true}))
	}
	rows := &rowLocks{named: a.Locks, plan: reload.Plan, exclusiveAs: mode}
	if a.Joined != nil && !engine.Is[engine.Embedded](a.Engine) {
		// A locking read shows whether the transaction's snapshot is stale.
		reload.Distrust()
		rows.alwaysPin = true
	}
	return txn.Run(a, db, rows.enter, func(tx *gorm.DB) error {
		reader := tx
		if snapshots, ok := a.Engine.(engine.SnapshotReader); ok && a.Joined != nil {
			reader = tx.Set(currentReadsKey, snapshots.CurrentRead()).Session(&gorm.Session{})
		}
		if err := reload.Into(reader, rows.stored); err != nil {
			return rows.explain(err)
		}
		return fn(gormx.Reset(tx))
	})
}
