package model

import (
	"reflect"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// planAssignments reads the statement's SET. Before GORM has built that, it follows
// callbacks.ConvertToAssignments, which would change the model that hooks compare with.
func (p *Plan) planAssignments() error {
	given, err := p.assignments()
	if err != nil {
		return err
	}
	changes := map[int]value{}
	for i, v := range given {
		if slices.Contains(p.model.named, i) {
			if changes[i], err = p.assigned(i, v); err != nil {
				return err
			}
		}
	}
	if len(changes) > 0 {
		p.after = func(before Row) []Row { return []Row{overlay(before, changes)} }
	}
	return nil
}

// assignments returns, by field, what an update sets.
func (p *Plan) assignments() (map[int]any, error) {
	m, stmt := p.model, p.stmt
	given := map[int]any{}
	if c, ok := stmt.Clauses["SET"]; ok {
		set, ok := c.Expression.(clause.Set)
		if !ok {
			return nil, p.unsupported("with a hand-built SET", "use clause.Set or Updates")
		}
		for _, assignment := range set {
			given[m.column(assignment.Column.Name)] = assignment.Value
		}
		return given, nil
	}

	allowed, dest := selectionOf(stmt, false, true), stmt.Dest
	values := reflect.ValueOf(dest)
	for values.Kind() == reflect.Pointer {
		values = values.Elem()
	}
	if !values.IsValid() {
		return nil, nil // GORM refuses it
	}
	if byName, ok := values.Interface().(map[string]any); ok {
		return p.mapColumns(byName, allowed), nil
	}
	source := &gorm.Statement{DB: stmt.DB}
	if values.Kind() != reflect.Struct || source.Parse(dest) != nil {
		return nil, nil // GORM refuses it
	}
	for i, tracked := range m.fields {
		f := source.Schema.LookUpField(tracked.DBName)
		if f == nil || !f.Updatable || !allowed.allows(f.DBName) {
			continue
		}
		// A struct that is its own model gives its key as the condition.
		if f.PrimaryKey && values.CanAddr() && dest == stmt.Model {
			continue
		}
		if v, zero := f.ValueOf(stmt.Context, values); !zero || allowed.columns[f.DBName] {
			given[i] = v
		}
	}
	return given, nil
}

func overlay(row Row, changes map[int]value) Row {
	row = slices.Clone(row)
	for i, v := range changes {
		row[i] = v
	}
	return row
}
