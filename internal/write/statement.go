// Package write runs one locked GORM statement: it finds the rows, locks their names, checks
// them again, and runs the SQL on those rows alone.
package write

import (
	"context"
	"fmt"
	"runtime"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// Locker locks the statements of one plugin.
type Locker struct {
	Defaults acquire.Options
	Pools    acquire.Pools
	Models   model.Registry
}

// NewAttempt starts a request on db, with no names yet.
func (l *Locker) NewAttempt(db *gorm.DB) (*acquire.Attempt, error) {
	return txn.NewAttempt(&l.Pools, l.Defaults, db)
}

// SkipKey is the key of a context under which statements take no model locks.
type SkipKey struct{}

func (l *Locker) declarationFor(stmt *gorm.Statement, kind model.Kind) model.Declaration {
	if kind == model.Exec || stmt.Schema == nil || stmt.Context.Value(SkipKey{}) != nil {
		return model.Declaration{}
	}
	return l.Models.Of(stmt.Schema)
}

const statementKey = "applock:statement"

// statement is a write that locks, from its first callback to its last.
type statement struct {
	locker  *Locker
	stmt    *gorm.Statement
	kind    model.Kind
	model   *model.Model // nil if only scopes lock
	parents []lock.Lock
	rows    *rowLocks
	ranSQL  bool
	t       *txn.Transaction // nil while there is nothing to lock

	// These are set if the statement began t.
	pool    gorm.ConnPool
	ctx     context.Context
	cancel  context.CancelFunc
	cleanup runtime.Cleanup
}

// Build implements clause.Expression, so that the statement's clauses can carry s.
func (*statement) Build(clause.Builder) {}

func statementOf(db *gorm.DB) *statement {
	if s, ok := db.Statement.Clauses[statementKey].Expression.(*statement); ok && s.stmt == db.Statement {
		return s
	}
	return nil
}

// Open takes the locks of a write's scopes and model, if it has any.
func (l *Locker) Open(db *gorm.DB, kind model.Kind) error {
	stmt := db.Statement
	if t := txn.On(stmt.ConnPool); t != nil {
		t.Writes.Add(1)
	}
	d := l.declarationFor(stmt, kind)
	m, parents := d.Model, l.Models.ParentLocks(stmt, kind, d)
	if d.Err != nil || (m == nil && len(scopesOf(stmt))+len(parents) == 0) {
		return d.Err
	}
	s := &statement{locker: l, stmt: stmt, kind: kind, model: m, parents: parents}
	stmt.Clauses[statementKey] = clause.Clause{Expression: s}
	var plan *model.Plan
	if m != nil {
		var err error
		if plan, err = m.Plan(stmt, kind, true); err != nil {
			return err
		}
	}
	return s.enter(db, plan, m != nil && m.MayChange(stmt, kind))
}

var errCallbacksChanged = fmt.Errorf("%w: one of GORM's callbacks was removed or replaced after the plugin was registered; register applock last", lock.ErrUnsupported)

// RequireOpen refuses a write whose locks would come too late: GORM moves a callback to the
// end if the one that it was put before is removed.
func (l *Locker) RequireOpen(db *gorm.DB, kind model.Kind) error {
	if statementOf(db) == nil && (len(scopesOf(db.Statement)) > 0 || l.declarationFor(db.Statement, kind).Model != nil) {
		return errCallbacksChanged
	}
	return nil
}

// enter enters a transaction with the statement's locks. With no names it does so only if
// more may come.
func (s *statement) enter(db *gorm.DB, plan *model.Plan, moreMayCome bool) error {
	a, err := s.locker.NewAttempt(db)
	if err != nil {
		return err
	}
	for i := range s.parents {
		s.parents[i].Principal = a.Principal
	}
	if a.Request, err = withScopes(a.Request, s.stmt, s.parents); err != nil {
		return err
	}
	enter := txn.Enter
	if plan != nil {
		s.rows = &rowLocks{Attempt: a, named: a.Locks, plan: plan}
		if enter = s.rows.enter; !moreMayCome && len(a.Locks) == 0 && !plan.NeedsRead() && len(plan.Locks(plan.Presumed)) == 0 {
			return nil
		}
	}
	s.cancel = a.LimitTransaction()
	err = a.Retry(func(a *acquire.Attempt) error {
		t, err := enter(a)
		if err == nil {
			s.t = t
		}
		return err
	})
	if err != nil || a.Joined != nil {
		return err
	}
	s.t.SetInherited(&a.Inherited)
	s.pool, s.stmt.ConnPool = s.stmt.ConnPool, s.t.ConnPool(a)
	s.ctx, s.stmt.Context = s.stmt.Context, a.Ctx
	// Another plugin's callback can panic where no wrapper sees it. Then the statement
	// is dropped, and the garbage collector ends its transaction.
	s.cleanup = runtime.AddCleanup(s, func(t *txn.Transaction) { go t.Rollback() }, s.t)
	return nil
}

// Restrict wraps the callback that sends a write's SQL. It locks the names that the statement
// has gained since it was opened, and has the SQL touch only rows whose names are held.
func Restrict(next gormx.Callback) gormx.Callback {
	return func(db *gorm.DB) {
		s := statementOf(db)
		if s == nil || s.model == nil || db.Error != nil {
			next(db)
			return
		}
		s.ranSQL = true
		plan, err := s.model.Plan(s.stmt, s.kind, false)
		if err == nil && s.t == nil {
			err = s.enter(db, plan, false)
		} else if err == nil {
			s.rows.Budget = acquire.NewBudget(s.rows.Ctx, s.rows.Timeout)
			err = s.rows.confirm(s.t, plan)
		}
		if db.AddError(err) != nil {
			return
		}
		defer plan.Fence(s.rows.stored, s.rows.Engine)()
		next(db)
		if plan.Upsert() && db.Error != nil && s.rows.Engine.Classify(db.Error) == engine.Fenced {
			db.Error = fmt.Errorf("%w or %w: the upsert met a row of %s whose names are not held, as it matched on another unique key "+
				"or has just changed; look the row up and Save it: %w", lock.ErrUnsupported, lock.ErrStaleSnapshot, s.stmt.Schema.Name, db.Error)
		}
	}
}

// Close commits the transaction that db's write began, or after an error rolls it back. It
// reports whether there was one.
func Close(db *gorm.DB) (began bool) {
	s := statementOf(db)
	if s == nil {
		return false
	}
	if db.Error == nil && s.model != nil && !s.ranSQL {
		_ = db.AddError(errCallbacksChanged)
	}
	_ = db.AddError(s.close(db.Error == nil))
	return s.pool != nil
}

func (s *statement) close(commit bool) error {
	delete(s.stmt.Clauses, statementKey)
	if s.cancel != nil {
		defer s.cancel()
	}
	if s.pool == nil {
		return nil
	}
	s.cleanup.Stop()
	s.stmt.ConnPool, s.stmt.Context = s.pool, s.ctx
	if commit {
		return s.t.Commit()
	}
	s.t.Rollback()
	return nil
}

// RollbackOnPanic wraps a callback. It rolls a locked write back if next panics or exits its goroutine.
func RollbackOnPanic(next gormx.Callback) gormx.Callback {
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
			if t := txn.On(db.Statement.ConnPool); t != nil && gormx.InDefaultTransaction(db) {
				t.Abort(acquire.ErrPanicked)
			}
		}()
		next(db)
		returned = true
	}
}
