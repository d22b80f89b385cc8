package applock

import (
	"errors"
	"fmt"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/model"
)

type callback = func(*gorm.DB)

// chain is one of GORM's callback processors, whose types are not exported.
type chain[R registrar] interface {
	registrar
	replacer
	Before(name string) R
}

type replacer interface {
	Get(name string) callback
	Replace(name string, fn callback) error
}

type registrar interface {
	Register(name string, fn callback) error
}

// registerCallbacks adds the plugin's callbacks, and wraps some of GORM's own. A chain has no
// defer, so only a wrapper can clean up after a hook that panics, and only a wrapper is sure to
// run right before the SQL.
func (p *Plugin) registerCallbacks(db *gorm.DB, traits *engine.Traits) error {
	all := db.Callback()
	return errors.Join(
		registerWrite(p, all.Create(), traits, model.Create, "gorm:create",
			"gorm:before_create", "gorm:save_before_associations", "gorm:save_after_associations", "gorm:after_create"),
		registerWrite(p, all.Update(), traits, model.Update, "gorm:update",
			"gorm:setup_reflect_value", "gorm:before_update", "gorm:save_before_associations", "gorm:save_after_associations", "gorm:after_update"),
		registerWrite(p, all.Delete(), traits, model.Delete, "gorm:delete",
			"gorm:before_delete", "gorm:delete_before_associations", "gorm:after_delete"),
		registerWrite(p, all.Raw(), traits, noModel, "gorm:raw"),
		registerRead(p, all.Query(), traits, "gorm:query"),
		registerRead(p, all.Row(), traits, "gorm:row"),
	)
}

func registerWrite[R registrar](p *Plugin, c chain[R], traits *engine.Traits, kind model.Kind, sql string, others ...string) error {
	const begin, commit = "gorm:begin_transaction", "gorm:commit_or_rollback_transaction"
	names := append(others, sql)
	first, errs := names[0], []error{p.verifyAround(c, traits, sql), wrap(c, sql, fenced)}
	// Exec has no transaction of GORM's, and nor has anything with SkipDefaultTransaction.
	if c.Get(begin) != nil && c.Get(commit) != nil {
		first, errs = begin, append(errs, wrap(c, commit, committing))
	}
	for _, name := range names {
		errs = append(errs, wrap(c, name, p.guarded))
	}
	return errors.Join(append(errs,
		c.Before(first).Register("applock:lock", p.opening(kind, traits)),
		c.Before(sql).Register("applock:require_lock", p.requireOpened(kind)),
		c.Register("applock:commit", closing),
	)...)
}

func registerRead[R registrar](p *Plugin, c chain[R], traits *engine.Traits, sql string) error {
	return errors.Join(p.verifyAround(c, traits, sql), c.Before(sql).Register("applock:lock", p.reading))
}

func wrap(c replacer, name string, wrapper func(next callback) callback) error {
	next := c.Get(name)
	if next == nil {
		return fmt.Errorf("%w: GORM's callback %s is missing", ErrUnsupported, name)
	}
	return c.Replace(name, wrapper(next))
}

// opening takes a write's locks, before GORM would begin its transaction.
func (p *Plugin) opening(kind model.Kind, traits *engine.Traits) callback {
	open := p.guarded(func(db *gorm.DB) { _ = db.AddError(p.open(db, kind)) })
	return func(db *gorm.DB) {
		if traits.OutlivesTransaction {
			// dbresolver may have pools from before the plugin was registered.
			db.Statement.ConnPool = watched(db.Statement.ConnPool)
		}
		if db.Error != nil || db.DryRun {
			return
		}
		if t := p.transactionOn(db.Statement.ConnPool); t != nil {
			t.writes.Add(1)
		}
		open(db)
	}
}

var errCallbacksChanged = fmt.Errorf("%w: one of GORM's callbacks was removed or replaced after the plugin was registered; register applock last", ErrUnsupported)

// requireOpened refuses a write whose locks would come too late: GORM moves a callback to the
// end if the one that it was put before is removed.
func (p *Plugin) requireOpened(kind model.Kind) callback {
	return func(db *gorm.DB) {
		if db.Error == nil && !db.DryRun && statementOf(db) == nil && (len(markersOf(db.Statement)) > 0 || p.declarationFor(db.Statement, kind).model != nil) {
			_ = db.AddError(errCallbacksChanged)
		}
	}
}

// fenced runs a write's SQL once the names that hooks have set are held too.
func fenced(next callback) callback {
	return func(db *gorm.DB) {
		if s := statementOf(db); s != nil && s.model != nil && db.Error == nil {
			s.runSQL(db, next)
		} else {
			next(db)
		}
	}
}

// committing ends the plugin's transaction where GORM would end its own. GORM must not: it
// remembers having begun one for an earlier use of the same statement.
func committing(commit callback) callback {
	return func(db *gorm.DB) {
		s := statementOf(db)
		if s != nil {
			closing(db)
		}
		if s == nil || s.pool == nil {
			commit(db)
		}
	}
}

func closing(db *gorm.DB) {
	if s := statementOf(db); s != nil {
		if db.Error == nil && s.model != nil && !s.ranSQL {
			_ = db.AddError(errCallbacksChanged)
		}
		_ = db.AddError(s.close(db.Error == nil))
	}
}

// guarded rolls a locked write back if next panics or exits its goroutine.
func (p *Plugin) guarded(next callback) callback {
	return func(db *gorm.DB) {
		returned := false
		defer func() {
			if returned {
				return
			}
			if s := statementOf(db); s != nil {
				_ = s.close(false)
			}
			// A hook or an association may have locked in the transaction that GORM began.
			if _, implicit := db.InstanceGet("gorm:started_transaction"); implicit {
				if t := p.transactionOn(db.Statement.ConnPool); t != nil {
					t.abort(errPanicked, false)
				}
			}
		}()
		next(db)
		returned = true
	}
}

// currentReadsKey is the setting that makes a query and its preloads locking reads.
const currentReadsKey = "applock:current_reads"

func (p *Plugin) reading(db *gorm.DB) {
	if present := markersOf(db.Statement); len(present) > 0 && !db.DryRun {
		if db.Error == nil {
			_ = db.AddError(p.lockRead(db, present))
		}
		gormx.FailRow(db)
	}
	if _, current := db.Get(currentReadsKey); current {
		db.Statement.AddClauseIfNotExists(clause.Locking{Strength: clause.LockingStrengthShare})
	}
}
