package applock

import (
	"errors"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
	"github.com/gorm-applock/applock/internal/txstate"
	"github.com/gorm-applock/applock/internal/write"
)

// registerCallbacks adds the plugin's callbacks, and wraps some of GORM's own.
func (p *Plugin) registerCallbacks(db *gorm.DB, w *txn.Watcher) error {
	all := db.Callback()
	return errors.Join(
		registerWrite(p, all.Create(), w, model.Create, "gorm:create",
			"gorm:before_create", "gorm:save_before_associations", "gorm:save_after_associations", "gorm:after_create"),
		registerWrite(p, all.Update(), w, model.Update, "gorm:update",
			"gorm:setup_reflect_value", "gorm:before_update", "gorm:save_before_associations", "gorm:save_after_associations", "gorm:after_update"),
		registerWrite(p, all.Delete(), w, model.Delete, "gorm:delete",
			"gorm:before_delete", "gorm:delete_before_associations", "gorm:after_delete"),
		registerWrite(p, all.Raw(), w, model.Exec, "gorm:raw"),
		registerRead(p, all.Query(), "gorm:query"),
		registerRead(p, all.Row(), "gorm:row"),
		all.Query().Before("gorm:preload").Register("applock:reload", write.AfterRead),
	)
}

// registerWrite sets up a chain whose callback sql sends the statement.
func registerWrite[R gormx.Registrar](p *Plugin, c gormx.Chain[R], w *txn.Watcher, kind model.Kind, sql string, others ...string) error {
	names := append(others, sql)
	first, errs := names[0], []error{gormx.Wrap(c, sql, txstate.Guard), registerJoin(p, c), gormx.Wrap(c, sql, func(next gormx.Callback) gormx.Callback { return p.locker.Send(kind, next) })}
	// Exec has no transaction of GORM's, and nor has anything with SkipDefaultTransaction.
	if c.Get(gormx.BeginCallback) != nil && c.Get(gormx.CommitCallback) != nil {
		first = gormx.BeginCallback
		errs = append(errs, gormx.Wrap(c, gormx.BeginCallback, txstate.WatchDefaultBegin),
			gormx.Wrap(c, gormx.CommitCallback, txstate.WatchDefaultCommit), gormx.Wrap(c, gormx.CommitCallback, commitOwnTransaction))
	} else if kind != model.Exec && c.Get(gormx.CommitCallback) == nil {
		// Under GORM's name, so that other plugins' callbacks go before or after the commit as they ask.
		errs = append(errs, c.Register(gormx.CommitCallback, func(db *gorm.DB) { write.Close(db) }))
	}
	for _, name := range names {
		errs = append(errs, gormx.Wrap(c, name, write.RollbackOnPanic))
	}
	step := func(run func(*gorm.DB, model.Kind) error) gormx.Callback {
		return write.RollbackOnPanic(func(db *gorm.DB) {
			if db.Error == nil && !db.DryRun {
				_ = db.AddError(run(db, kind))
			}
		})
	}
	open := step(p.locker.Open)
	return errors.Join(append(errs,
		c.Before(first).Register("applock:lock", func(db *gorm.DB) {
			w.BeforeWrite(db.Statement)
			write.RestoreScopes(db)
			open(db)
		}),
		c.Before(sql).Register("applock:require_lock", step(p.locker.RequireOpen)),
		c.Register("applock:commit", func(db *gorm.DB) { write.Close(db) }),
	)...)
}

func registerRead[R gormx.Registrar](p *Plugin, c gormx.Chain[R], sql string) error {
	return errors.Join(gormx.Wrap(c, sql, txstate.Guard), registerJoin(p, c), gormx.Wrap(c, sql, p.locker.Read), c.Before(sql).Register("applock:lock", func(db *gorm.DB) {
		write.RestoreScopes(db)
		p.locker.BeforeRead(db)
	}))
}

// registerJoin comes first, so that other plugins see the statement in its transaction.
func registerJoin[R gormx.Registrar](p *Plugin, c gormx.Chain[R]) error {
	if !p.locker.Defaults.JoinContext {
		return nil
	}
	return c.Before("*").Register(gormx.JoinCallback, txn.JoinContext)
}

// commitOwnTransaction ends the plugin's transaction where GORM would end its own. GORM must not:
// it remembers having begun one for an earlier use of the same statement.
func commitOwnTransaction(commit gormx.Callback) gormx.Callback {
	return func(db *gorm.DB) {
		if !write.Close(db) {
			commit(db)
		}
	}
}
