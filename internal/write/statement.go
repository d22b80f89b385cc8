package write

import (
	"context"
	"fmt"
	"runtime"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
	"github.com/gorm-applock/applock/internal/txstate"
)

const statementKey = "applock:statement"

// statement is a write that locks, from its first callback to its last.
type statement struct {
	locker  *Locker
	stmt    *gorm.Statement
	kind    model.Kind
	model   *model.Model // nil if only scopes or parents lock
	parents []lock.Lock
	rows    *rowLocks
	ranSQL  bool
	t       *txn.Transaction // nil while there is nothing to lock
	// spent is how much of the timeout the locks have taken so far.
	spent    time.Duration
	refusals *refusals

	// These are set if the statement began t.
	pool    gorm.ConnPool
	ctx     context.Context
	cancel  context.CancelFunc
	cleanup runtime.Cleanup
	// tracked sees whether hooks and callbacks use t. It is set if the statement may want to begin again.
	tracked *txstate.Tx
	// canBeginAgain says that a rollback would lose nothing, and tries counts the tries at the SQL.
	canBeginAgain bool
	tries         int
	// conditions is how many the statement had when it was opened.
	conditions int
}

// Build implements clause.Expression, so that the statement's clauses can carry s.
func (*statement) Build(clause.Builder) {}

func statementOf(db *gorm.DB) *statement {
	if s, ok := db.Statement.Clauses[statementKey].Expression.(*statement); ok && s.stmt == db.Statement {
		return s
	}
	return nil
}

// Open takes the locks of a write's scopes and model, if it has any, before its hooks.
func (l *Locker) Open(db *gorm.DB, kind model.Kind) error {
	stmt := db.Statement
	countWrite(stmt)
	adoptScopes(stmt)
	d := l.declarationFor(stmt, kind)
	m, err := l.enforced(stmt, d)
	parents := l.Models.ParentLocks(stmt, kind, d, l.reportsOnly)
	if m == nil && err == nil && len(scopesOf(stmt))+len(parents) == 0 {
		return nil
	}
	s := &statement{locker: l, stmt: stmt, kind: kind, model: m, parents: parents, refusals: &refusals{}}
	stmt.Clauses[statementKey] = clause.Clause{Expression: s}
	if err == nil {
		err = s.open(db)
	}
	return s.refuse(db, err)
}

func (s *statement) open(db *gorm.DB) error {
	if s.model == nil {
		return s.enter(db, nil)
	}
	plan, err := s.model.PlanEarly(s.stmt, s.kind, s.locker.catalog(db))
	if err != nil {
		return err
	}
	// A hook may count on a Lock scope for all that it does. It may also count on a *sql.Tx, so it gets the
	// wrapper only where beginning again is common.
	hooked := s.model.HasHooks(s.stmt, s.kind)
	s.canBeginAgain = !gormx.InTransaction(db) && (plan.Incomplete || plan.Upsert() || (plan.NeedsRead() && !hooked)) && (!hooked || len(scopesOf(s.stmt)) == 0)
	s.conditions = model.CountConditions(s.stmt)
	if narrowed, _ := s.locker.narrowed.Load(s.model); narrowed == true && plan.ByCondition() && plan.NeedsRead() && !hooked && !deletesAssociations(s.stmt, s.kind) {
		plan = plan.Postponed() // or it would wait for rows that it will not touch
	}
	return s.enter(db, plan)
}

func deletesAssociations(stmt *gorm.Statement, kind model.Kind) bool {
	return kind == model.Delete && len(stmt.Selects) > 0
}

// enter enters a transaction with the statement's locks. With no names it does so only if more may come.
func (s *statement) enter(db *gorm.DB, plan *model.Plan) error {
	a, err := s.locker.attemptFor(db, withoutGenerated(txn.On(s.stmt.ConnPool), s.parents))
	if err != nil {
		return err
	}
	inherited := a.Inherited
	a = s.refusals.listen(a)
	enter := txn.Enter
	if plan != nil {
		early := !s.ranSQL
		s.rows = &rowLocks{Attempt: a, named: a.Locks, plan: plan, statement: true, early: early, t: txn.On(a.Joined),
			repeatable: s.canBeginAgain && s.tries <= minRestarts}
		moreMayCome := plan.Upsert() || (early && (plan.Incomplete || s.model.MayChange(s.stmt, s.kind)))
		enter = s.rows.enter
		if !moreMayCome && len(a.Locks) == 0 && !plan.NeedsRead() && len(s.rows.namesOf(plan.Presumed)) == 0 {
			return nil
		}
	}
	a, s.cancel = a.Limited()
	spent := s.spent
	err = a.Retry(func(a *acquire.Attempt) (final bool, _ error) {
		a, spent = a.Within(a.Resumed(spent)), 0
		entered, err := enter(a)
		for tries := 1; plan != nil && a.Joined == nil && failureOf(a, err).repeatsAlone(tries, a.Left() != 0); tries++ {
			entered, err = enter(a)
		}
		if err == nil {
			s.t, s.spent = entered.Transaction, a.Spent()
		}
		return false, err
	})
	if err != nil || a.Joined != nil {
		return err
	}
	s.t.SetInherited(&inherited)
	s.pool, s.stmt.ConnPool = s.stmt.ConnPool, s.t.ConnPool(a)
	s.ctx, s.stmt.Context = s.stmt.Context, a.Ctx
	// Another plugin's callback can panic where no wrapper sees it. Then the statement
	// is dropped, and the garbage collector ends its transaction.
	s.cleanup = runtime.AddCleanup(s, func(t *txn.Transaction) { go t.RollbackAbandoned() }, s.t)
	if s.canBeginAgain && !s.ranSQL { // before Bind, so that the context's transaction is tracked too
		s.tracked = s.t.Track(s.stmt)
	}
	s.t.Bind(a, s.stmt)
	return nil
}

// confirm takes the names that plan, made right before the SQL, has beyond those taken so far.
func (s *statement) confirm(db *gorm.DB, plan *model.Plan) error {
	if s.t == nil {
		return s.enter(db, plan)
	}
	l := s.rows
	l.resume(s.spent)
	l.repeatable, l.untouched = l.repeatable && s.canBeginAgain, l.untouched && s.canBeginAgain
	covered, err := l.confirm(plan, !s.canBeginAgain)
	s.spent = l.Spent()
	if err != nil || covered {
		return err
	}
	s.letGo()
	return s.enter(db, plan)
}

// Close commits the transaction that db's write began, or after an error rolls it back. It
// reports whether there was one.
func Close(db *gorm.DB) (began bool) {
	s := statementOf(db)
	if s == nil {
		return false
	}
	if db.Error == nil && s.model != nil && !s.ranSQL {
		s.fail(db, errCallbacksChanged)
	}
	delete(s.stmt.Clauses, statementKey)
	_ = db.AddError(s.end(db.Error == nil))
	if db.Error != nil && s.pool != nil && db.SkipDefaultTransaction && s.t.Pool.Engine.Classify(db.Error) == engine.Aborted {
		db.Error = fmt.Errorf("%w: a hook or callback ignored a failed statement, so the write was rolled back: locks need a transaction, "+
			"even with SkipDefaultTransaction; run a statement that may fail in tx.Transaction: %w", lock.ErrUnsupported, db.Error)
	}
	return s.pool != nil
}

// end ends the transaction, if the statement began it.
func (s *statement) end(commit bool) error {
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
				delete(s.stmt.Clauses, statementKey)
				_ = s.end(false)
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
