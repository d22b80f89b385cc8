package write

import (
	"fmt"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// restriction is the plugin's condition in an update or delete. It notes where its parameters
// went, so that the same SQL can be sent again with others.
type restriction struct {
	clause.Expression
	built      bool
	first, end int
}

func (r *restriction) Build(builder clause.Builder) {
	stmt := builder.(*gorm.Statement)
	r.built, r.first = true, len(stmt.Vars)
	r.Expression.Build(builder)
	r.end = len(stmt.Vars)
}

var errRowMoved = fmt.Errorf("%w: the rows that the statement matches changed as it ran, so it would have missed some; try again", lock.ErrStaleSnapshot)

// sendConditional runs an update or delete. It plans as GORM builds the WHERE, and so sees what is sent.
func (s *statement) sendConditional(db *gorm.DB, next gormx.Callback) {
	var r *restriction
	planned := false
	undo := gormx.OnWhere(s.stmt, s.stmt.AllowGlobalUpdate, func(where clause.Clause) clause.Clause {
		planned = true
		if db.Error != nil {
			return where
		}
		var err error
		r, where, err = s.restrict(db, where)
		s.fail(db, err)
		return where
	})
	func() {
		defer undo()
		next(db)
	}()
	switch {
	case db.Error != nil || s.stmt.SQL.Len() == 0:
	case !planned || (r != nil && !r.built):
		s.abort(db, fmt.Errorf("%w: another plugin has built the %s of %s without its WHERE clause, so its rows could not be locked", lock.ErrUnsupported, s.kind, s.stmt.Schema.Name))
	case r != nil && !s.rows.checked.Picks():
		s.requireComplete(db, next, r)
	}
}

// restrict locks the rows of the statement, and returns a WHERE that keeps it to them.
func (s *statement) restrict(db *gorm.DB, where clause.Clause) (*restriction, clause.Clause, error) {
	if gormx.LacksConditions(s.stmt) {
		return nil, where, gorm.ErrMissingWhereClause
	}
	plan, err := s.model.Plan(s.stmt, s.kind)
	if err == nil {
		err = s.confirm(db, plan)
	}
	if err != nil || !plan.NeedsRead() {
		return nil, where, err
	}
	l := s.rows
	if l.checked.Picks() {
		r := &restriction{Expression: l.checked.Keys(s.stmt, l.stored.Rows)}
		where.Expression = nil
		return r, model.Narrow(where, r, false), nil
	}
	if l.Traits.OneLock { // nobody else writes
		return nil, where, nil
	}
	r := &restriction{Expression: l.checked.Among(l.stored.Rows)}
	return r, model.Narrow(where, r, l.checked.NeedsBrackets()), nil
}

// requireComplete makes sure that the restriction has kept the write off no row that matched at the
// check. A writer without locks can have moved one, or the result of a subquery can have changed.
// If nothing was written, the write follows the rows; otherwise it must not commit.
func (s *statement) requireComplete(db *gorm.DB, next gormx.Callback, r *restriction) {
	l := s.rows
	for tries := 0; db.Error == nil && (!l.pinned || l.checked.ReadsOtherRows()) && l.Engine.MayHaveSkipped(db.RowsAffected, l.stored.Count); tries++ {
		before, wrote := l.stored.Rows, db.RowsAffected > 0
		purpose := engine.Verify
		if l.pinned {
			purpose = engine.ForUpdate
		}
		if err := l.read(purpose); err != nil {
			_ = db.AddError(err)
			return
		}
		if wrote {
			// The rows that it wrote may have new names, which are held too.
			if len(lock.Missing(l.withOptions(s.model.Locks(l.stored.Rows)), l.held)) > 0 {
				s.abort(db, errRowMoved)
			}
			return
		}
		if !l.checked.HasOthers(l.stored.Rows, before) {
			return
		} else if l.plan.MovesRows() && len(l.missing()) == 0 { // perhaps it wrote them, and a trigger or NOCOUNT hid that
			s.abort(db, errRowMoved)
			return
		}
		l.resume(s.spent)
		if _, err := l.add(true); err != nil {
			s.fail(db, err)
			return
		}
		again := gormx.Scratch(s.stmt)
		l.checked.Among(l.stored.Rows).Build(again)
		if len(again.Vars) != r.end-r.first || tries == minRestarts {
			_ = db.AddError(errRowMoved)
			return
		}
		copy(s.stmt.Vars[r.first:], again.Vars)
		next(db) // which builds nothing, as the SQL is there
	}
}

// abort fails a write that has been sent, and keeps a caller's transaction from committing it.
func (s *statement) abort(db *gorm.DB, err error) {
	s.fail(db, err)
	if t := txn.On(s.stmt.ConnPool); t != nil {
		t.Abort(err)
	} else if tx, ok := s.stmt.ConnPool.(gorm.TxCommitter); ok {
		_ = tx.Rollback()
	}
}
