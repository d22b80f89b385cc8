package model

import (
	"fmt"
	"reflect"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// Reload reads records again once their rows are locked. It keeps what was passed
// in, so every try starts alike.
type Reload struct {
	*Plan
	targets []reflect.Value
	keys    []Row
	passed  []Row // without zero fields
}

// PlanReload plans for record, a pointer to a struct or a slice, on stmt's table.
func (m *Model) PlanReload(stmt *gorm.Statement, record any) (*Reload, error) {
	r := &Reload{Plan: &Plan{model: m, stmt: stmt, kind: Read}, targets: m.records(reflect.ValueOf(record))}
	v := reflect.Indirect(reflect.ValueOf(record))
	if len(r.targets) == 0 || !v.CanAddr() || (v.Kind() == reflect.Slice && v.Len() != len(r.targets)) {
		return nil, fmt.Errorf("%w: WithRecordLock needs a pointer to a record, or to a slice of one or more; got %T", lock.ErrInvalid, record)
	}
	var err error
	if r.passed, err = m.rowsOf(stmt.Context, record, always); err != nil {
		return nil, err
	}
	if r.keys, err = m.rowsOf(stmt.Context, record, func(f field) bool { return !f.PrimaryKey }); err != nil {
		return nil, err
	}
	for _, row := range r.passed {
		if !slices.ContainsFunc(m.keys, func(i int) bool { return row[i].set }) {
			return nil, fmt.Errorf("%w: WithRecordLock on model %s: %w", lock.ErrInvalid, m.schema.Name, gorm.ErrPrimaryKeyRequired)
		}
	}
	r.byKey = []keyedRows{{m.keys, r.keys}}
	r.trusted = m.namesAreTrusted()
	if r.trusted {
		r.Presumed = r.keys
	} else if !slices.ContainsFunc(r.passed, func(row Row) bool { return !row.has(m.named) }) {
		r.Presumed = r.passed
	}
	return r, nil
}

// Into overwrites the records with what db finds, all or none. The names of the
// stored rows are held.
func (r *Reload) Into(e engine.Engine, db *gorm.DB, stored []Row) error {
	m := r.model
	locked := map[string]Row{}
	for _, row := range stored {
		locked[row.text(m.keys)] = row
	}
	found, err := r.find(e, db, r.keys)
	if err != nil {
		return err
	}
	fresh := make([]reflect.Value, len(r.targets))
	for n, wanted := range r.keys {
		key := wanted.text(m.keys)
		if _, ok := found[key]; !ok {
			// The collation may have matched another spelling of the key.
			one, err := r.find(e, db, []Row{wanted})
			if err != nil {
				return err
			}
			for spelling, record := range one {
				key, found[spelling] = spelling, record
			}
		}
		row, isLocked := locked[key]
		fresh[n] = found[key]
		if !fresh[n].IsValid() || (!isLocked && !r.trusted) {
			return gorm.ErrRecordNotFound
		}
		for _, i := range m.named {
			if passed := r.passed[n][i]; passed.set && !m.fields[i].PrimaryKey && (!row[i].set || row[i].segment != passed.segment) {
				return fmt.Errorf("applock: the stored %s has another %s than the one passed in: %w", m.schema.Name, m.fields[i].Name, gorm.ErrRecordNotFound)
			}
		}
	}
	for n, target := range r.targets {
		target.Set(fresh[n])
	}
	return nil
}

// find loads the rows with these keys, by the text of their stored key.
func (r *Reload) find(e engine.Engine, db *gorm.DB, keys []Row) (map[string]reflect.Value, error) {
	m := r.model
	records, err := m.find(e, db, keys, reflect.SliceOf(m.schema.ModelType))
	if err != nil {
		return nil, err
	}
	found := map[string]reflect.Value{}
	for _, record := range m.records(records) {
		row, err := m.rowOf(db.Statement.Context, record, func(f field) bool { return !f.PrimaryKey })
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(m.schema.PrimaryFields, func(f *schema.Field) bool { return !f.ReflectValueOf(db.Statement.Context, record).IsZero() }) {
			return nil, fmt.Errorf("%w: WithRecordLock must reload the primary key of %s; add it to Select", lock.ErrInvalid, m.schema.Name)
		}
		found[row.text(m.keys)] = record
	}
	return found, nil
}

// find returns a slice of that type with the rows that have these keys and match db's conditions.
func (m *Model) find(e engine.Engine, db *gorm.DB, keys []Row, sliceType reflect.Type) (reflect.Value, error) {
	all := reflect.MakeSlice(sliceType, 0, len(keys))
	for rows := range slices.Chunk(keys, e.MaxValues()/len(m.keys)) {
		records := reflect.New(sliceType)
		query := db.Model(records.Interface())
		stmt := query.Statement
		matching := m.match(e, stmt, stmt.Table, keyedRows{m.keys, rows})
		undo := gormx.OnWhere(stmt, true, func(where clause.Clause) clause.Clause { return Narrow(where, matching, true) })
		err := query.Find(records.Interface()).Error
		undo()
		if err != nil {
			return all, err
		}
		all = reflect.AppendSlice(all, records.Elem())
	}
	return all, nil
}
