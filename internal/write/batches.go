package write

import (
	"cmp"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// InBatches walks db's rows in key order, and runs fn on each batch under its names. mode replaces
// the templates' Exclusive. db must be the call's own copy.
func InBatches(a *acquire.Attempt, db *gorm.DB, m *model.Model, dest any, size int, mode lock.Mode, fn func(tx *gorm.DB) error) error {
	a, err := takeScopes(a, db, db.Statement.Model)
	if err != nil {
		return err
	}
	walk, err := m.NewWalk(a.Engine, db, dest, size)
	for more := !db.DryRun; more && err == nil; {
		more, err = nextBatch(a, db, walk, mode, fn)
	}
	return err
}

func nextBatch(a *acquire.Attempt, db *gorm.DB, walk *model.Walk, mode lock.Mode, fn func(tx *gorm.DB) error) (more bool, err error) {
	lookup, ok, err := walk.Next()
	if !ok || err != nil {
		return false, err
	}
	a, cancel := a.Limited()
	defer cancel()
	keys := func() ([]model.Row, error) {
		found, err := lookup.Run(a.Ctx, a.On(a.Source), engine.Plain, model.Limit{Names: a.MaxLocks})
		return found.Rows, cmp.Or(lock.Canceled(a.Ctx), err)
	}
	batch, err := keys()
	if len(batch) == 0 || err != nil {
		return false, err
	}
	rows := reloadLocks(a, walk.Plan(batch), mode)
	_, err = txn.Run(a, db, rows.enter, func(tx *gorm.DB, _ []lock.Lock) error {
		loaded := 0
		err := rows.reloading(tx, func(db *gorm.DB) (err error) {
			loaded, err = walk.Load(db, batch, rows.stored.Rows)
			return err
		})
		if loaded == 0 || err != nil {
			return err
		}
		return fn(gormx.Reset(tx))
	})
	if missed := walk.Missed(batch, rows.stored.Rows); len(missed) > 0 && err == nil {
		var again []model.Row
		if again, err = keys(); err == nil {
			err = walk.CheckGone(missed, again)
		}
	}
	if err != nil {
		return false, err
	}
	return walk.Advance(batch)
}
