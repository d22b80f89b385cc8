package write

import (
	"fmt"
	"maps"
	"reflect"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// conditional sends an update or delete. It plans as GORM builds the WHERE, and so sees what is sent.
type conditional struct {
	*statement
	next gormx.Callback
	// clauses are those from which GORM built the first try. It cannot be asked for them again, as it
	// has changed the records meanwhile.
	clauses map[string]clause.Clause
	// records is a copy of the destination, if the write returns rows into it.
	records reflect.Value
}

// restriction is the plugin's condition in an update or delete.
type restriction struct {
	clause.Expression
	// fenced says that it fails the write rather than leave out a row.
	fenced bool
	built  bool
}

func (r *restriction) Build(builder clause.Builder) {
	r.built = true
	r.Expression.Build(builder)
}

var errRowMoved = fmt.Errorf("%w: the rows that the statement matches changed as it ran, so it would have missed some; try again", lock.ErrStaleSnapshot)

func (c *conditional) try(db *gorm.DB) (unharmed bool) {
	var r *restriction
	planned, inSavepoint := false, false
	func() {
		endDryRun := func() {}
		defer gormx.OnWhere(c.stmt, c.stmt.AllowGlobalUpdate, func(where clause.Clause) clause.Clause {
			planned = true
			if db.Error != nil {
				return where
			}
			var err error
			r, where, err = c.restrict(db, where)
			c.fail(db, err)
			inSavepoint = r != nil && r.fenced && c.fenceNeedsSavepoint()
			if inSavepoint { // which must come after the names, so this pass only builds
				endDryRun = gormx.DryRun(db)
			}
			return where
		})()
		defer func() { endDryRun() }()
		if c.clauses != nil {
			c.buildAgain()
		}
		c.next(db) // which builds nothing if the SQL is there
	}()
	if inSavepoint && db.Error == nil {
		unharmed = c.sendFenced(db, c.next, true)
	} else if r != nil && r.fenced {
		unharmed = !c.rows.Engine.Upserts().FenceAborts()
	}
	switch {
	case r != nil && r.fenced && engine.IsFenceError(db.Error):
		db.Error = errRowMoved
		return unharmed
	case db.Error != nil || c.stmt.SQL.Len() == 0:
	case !planned || (r != nil && !r.built):
		err := fmt.Errorf("%w: another plugin has built the %s of %s without its WHERE clause, so its rows could not be locked", lock.ErrUnsupported, c.kind, c.stmt.Schema.Name)
		c.fail(db, err)
		c.abort(err)
	case r != nil && !c.rows.checked.Picks():
		unharmed, err := c.rows.requireComplete(db.RowsAffected)
		_ = db.AddError(err)
		return unharmed
	}
	return false
}

// restrict locks the rows of the statement, and returns a WHERE that keeps it to them.
func (c *conditional) restrict(db *gorm.DB, where clause.Clause) (*restriction, clause.Clause, error) {
	if gormx.LacksConditions(c.stmt) {
		return nil, where, gorm.ErrMissingWhereClause
	}
	plan, err := c.model.Plan(c.stmt, c.kind, c.locker.catalog(db))
	if err != nil {
		return nil, where, err
	}
	if c.clauses == nil && (plan.NeedsRead() || c.canBeginAgain) {
		c.remember()
	}
	if err := c.confirm(db, plan); err != nil || !plan.NeedsRead() {
		return nil, where, err
	}
	l := c.rows
	if l.checked.Picks() {
		r := &restriction{Expression: l.checked.Keys(c.stmt, l.stored.Rows)}
		where.Expression = nil
		return r, model.Narrow(where, r, false), nil
	}
	if l.Traits.OneLock { // nobody else writes
		return nil, where, nil
	}
	r := &restriction{Expression: l.checked.Among(l.stored.Rows)}
	if l.checked.ReadsOtherRows() && l.stored.Count > 0 { // with no row, the write is right as of the check
		r = &restriction{Expression: l.checked.AmongOrFail(c.stmt, c.kind, l.stored.Rows), fenced: true}
	}
	return r, model.Narrow(where, r, l.checked.NeedsBrackets()), nil
}

func (c *conditional) remember() {
	c.clauses = maps.Clone(c.stmt.Clauses)
	if _, returns := c.clauses["RETURNING"]; returns && c.stmt.ReflectValue.CanSet() {
		c.records = reflect.New(c.stmt.ReflectValue.Type()).Elem()
		c.records.Set(c.stmt.ReflectValue)
	}
}

func (c *conditional) buildAgain() {
	defer func(own map[string]clause.Clause) { c.stmt.Clauses = own }(c.stmt.Clauses)
	c.stmt.Clauses = c.clauses
	c.stmt.Build(model.BuiltClauses(c.stmt, c.kind)...)
}

func (c *conditional) reset(*gorm.DB, error) error {
	if c.records.IsValid() {
		c.stmt.ReflectValue.Set(c.records)
	}
	return nil
}

func (c *conditional) giveUp(db *gorm.DB, unharmed bool) {
	if !unharmed {
		c.abort(db.Error)
	}
}

// abort keeps a caller's transaction from committing a write that has been sent.
func (c *conditional) abort(cause error) {
	if t := txn.On(c.stmt.ConnPool); t != nil {
		t.Abort(cause)
	} else if tx, ok := c.stmt.ConnPool.(gorm.TxCommitter); ok {
		_ = tx.Rollback()
	}
}

// requireComplete returns errRowMoved if the restriction has kept a write off a row that matched at the
// check, as when a writer without locks has moved one. unharmed says that nothing was written.
func (l *rowLocks) requireComplete(affected int64) (unharmed bool, _ error) {
	switch {
	case affected < l.stored.Count && l.checked.ReadsOtherRows() && l.checked.Varies(): // its fence may have seen other rows than the write
		return false, errRowMoved
	case affected == l.stored.Count || l.pinned:
		return false, nil
	}
	before, purpose := l.stored.Rows, engine.Verify
	if l.Traits.FirstReadFixesSnapshot && !l.untouched {
		purpose = engine.ForUpdate
	}
	l.untouched = false
	if err := l.read(purpose); err != nil {
		return false, err
	}
	if affected > 0 {
		// The rows that it wrote may have new names, which are held too.
		if len(lock.Missing(l.withOptions(l.plan.NamesAsTheyAre(l.stored.Rows)), l.held)) == 0 {
			return false, nil
		}
		return false, errRowMoved
	}
	reached := l.checked.CountAmong(l.stored.Rows, before)
	if reached == len(l.stored.Rows) {
		return false, nil
	}
	mayHaveWritten := reached > 0 || (l.plan.MovesRows() && len(l.missing()) == 0) // a trigger can hide that
	return !mayHaveWritten, errRowMoved
}
