package model

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// Walk goes through the rows that a query matches, in the order of their keys.
type Walk struct {
	model  *Model
	engine engine.Engine
	db     *gorm.DB
	dest   reflect.Value
	size   int
	// left and offset are what remains of the query's own Limit and Offset. left is negative for none.
	left, offset int
	last         Row
}

// NewWalk prepares a walk whose batches go into dest. db must be the call's own copy.
func (m *Model) NewWalk(e engine.Engine, db *gorm.DB, dest any, size int) (*Walk, error) {
	v := reflect.ValueOf(dest)
	if v.Kind() != reflect.Pointer || v.Elem().Kind() != reflect.Slice {
		return nil, fmt.Errorf("%w: LockInBatches needs a pointer to a slice of records; got %T", lock.ErrInvalid, dest)
	} else if len(m.keys) == 0 {
		return nil, fmt.Errorf("%w: LockInBatches on model %s: %w", lock.ErrInvalid, m.schema.Name, gorm.ErrPrimaryKeyRequired)
	}
	w := &Walk{model: m, engine: e, db: db.Session(&gorm.Session{}), dest: v.Elem(), size: size, left: -1}
	if own, ok := db.Statement.Clauses["LIMIT"].Expression.(clause.Limit); ok {
		w.offset = own.Offset
		if own.Limit != nil {
			w.left = *own.Limit
		}
	}
	delete(db.Statement.Clauses, "LIMIT")
	order := clause.OrderBy{}
	for _, i := range m.keys {
		order.Columns = append(order.Columns, clause.OrderByColumn{Column: m.qualified(i)})
	}
	db.Statement.Clauses["ORDER BY"] = clause.Clause{Name: "ORDER BY", Expression: order}
	return w, nil
}

// Next returns the look-up for the keys of the next batch. It is not ok past the query's Limit.
func (w *Walk) Next() (lookup Lookup, ok bool, err error) {
	size := w.size
	if w.left >= 0 {
		size = min(size, w.left)
	}
	if size == 0 {
		return lookup, false, nil
	}
	// A dry run lets scopes, joins and other plugins add to the query as they will to the reload.
	dry := w.db.Session(&gorm.Session{DryRun: true, SkipHooks: true}).Limit(size).Offset(w.offset)
	stmt := dry.Statement
	stmt.Preloads = nil
	err = fmt.Errorf("%w: LockInBatches needs a query that GORM builds from its clauses", lock.ErrUnsupported)
	gormx.OnWhere(stmt, true, func(where clause.Clause) clause.Clause {
		if w.last != nil {
			stmt.Clauses["WHERE"] = Narrow(where, w.afterLast(), true)
		}
		clauses := []string{"SELECT", "WHERE", "GROUP BY", "ORDER BY", "LIMIT"}
		if _, grouped := stmt.Clauses["GROUP BY"]; !grouped && !stmt.Distinct && !mergesRows.MatchString(strings.Join(stmt.Selects, ",")) {
			clauses = clauses[1:]
		}
		lookup = Lookup{model: w.model, engine: w.engine, perRow: true}
		err = lookup.add(stmt, Read, clauses...)
		return where
	})
	return lookup, true, cmp.Or(dry.Find(reflect.New(w.dest.Type()).Interface()).Error, err)
}

// afterLast is the condition that a key comes after the last batch.
func (w *Walk) afterLast() clause.Expression {
	m := w.model
	last := len(m.keys) - 1
	condition := gorm.Expr("? > ?", m.qualified(m.keys[last]), w.last[m.keys[last]].raw)
	for _, i := range slices.Backward(m.keys[:last]) {
		column, value := m.qualified(i), w.last[i].raw
		condition = gorm.Expr("? >= ? AND ( ? > ? OR ? )", column, value, column, value, condition)
	}
	return condition
}

// Plan is the plan for the rows of a batch.
func (w *Walk) Plan(rows []Row) *Plan {
	m := w.model
	keysAreTrusted := !slices.ContainsFunc(m.keys, func(i int) bool { return !m.fields[i].trusted })
	return &Plan{model: m, stmt: w.db.Statement, kind: Read, byKey: []keyedRows{{m.keys, rows}}, Presumed: rows, trusted: keysAreTrusted && m.namesAreTrusted()}
}

// Load reads those rows of a batch that were checked and still match into the destination, and
// returns their number.
func (w *Walk) Load(tx *gorm.DB, rows, checked []Row) (int, error) {
	locked := w.Missed(rows, w.Missed(rows, checked)) // in the batch's order
	found, err := w.model.find(w.engine, tx, locked, w.dest.Type())
	if err == nil {
		w.dest.Set(found)
	}
	return w.dest.Len(), err
}

// Advance moves past a batch, and reports whether more may follow.
func (w *Walk) Advance(rows []Row) (more bool, err error) {
	last := rows[len(rows)-1]
	if w.last != nil && last.text(w.model.keys) == w.last.text(w.model.keys) {
		return false, w.errKeyChanges()
	}
	w.last, w.offset = last, 0
	if w.left > 0 {
		w.left -= len(rows)
	}
	return len(rows) >= w.size, nil
}

// Missed returns the rows of a batch that the check did not find by their keys.
func (w *Walk) Missed(rows, checked []Row) []Row {
	found := map[string]bool{}
	for _, row := range checked {
		found[row.text(w.model.keys)] = true
	}
	return slices.DeleteFunc(slices.Clone(rows), func(row Row) bool { return found[row.text(w.model.keys)] })
}

// CheckGone refuses to go on if missed rows are still among those of the batch, read again.
func (w *Walk) CheckGone(missed, again []Row) error {
	if len(w.Missed(missed, again)) < len(missed) {
		return w.errKeyChanges()
	}
	return nil
}

func (w *Walk) errKeyChanges() error {
	return fmt.Errorf("%w: LockInBatches cannot find rows of model %s by the keys that it has read, as the key's Go type changes the stored value",
		lock.ErrUnsupported, w.model.schema.Name)
}
