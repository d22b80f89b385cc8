package model

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"gorm.io/gorm/clause"
)

// planCreate follows callbacks.ConvertToCreateValues, which cannot be called here
// because it changes the records.
func (p *Plan) planCreate() error {
	if insert, ok := p.stmt.Clauses["INSERT"].Expression.(clause.Insert); ok && strings.Contains(strings.ToUpper(insert.Modifier), "REPLACE") {
		return p.unsupported("with OR REPLACE", "use clause.OnConflict")
	}
	updates := IsUpsert(p.stmt)
	upsert, ok := p.stmt.Clauses["ON CONFLICT"].Expression.(clause.OnConflict)
	if updates && !ok {
		return p.unsupported("with a hand-built ON CONFLICT", "use clause.OnConflict")
	}
	var target []int
	var unique [][]int
	if updates {
		target, unique = p.trackConflictKeys(upsert)
	}
	allowed := selectionOf(p.stmt, true, false)
	var given []map[int]any // by field, what each row sends
	switch dest := reflect.Indirect(reflect.ValueOf(p.stmt.Dest)).Interface().(type) {
	case map[string]any:
		given = append(given, p.mapColumns(dest, allowed))
	case []map[string]any:
		for _, values := range dest {
			given = append(given, p.mapColumns(values, allowed))
		}
	default:
		records := p.model.records(reflect.ValueOf(p.stmt.Dest))
		if v := p.stmt.ReflectValue; len(records) == 0 && (v.Kind() == reflect.Struct || (v.Kind() == reflect.Slice && v.Len() > 0)) {
			return p.unsupported("from another type", "create the model itself or a map")
		}
		for _, record := range records {
			given = append(given, p.structColumns(record, allowed))
		}
	}

	sent := map[int]bool{} // the columns of the INSERT
	for _, columns := range given {
		for i := range columns {
			sent[i] = true
		}
	}
	p.inserted = make([]Row, 0, len(given))
	for _, columns := range given {
		row, err := p.insertedRow(columns, sent)
		if err != nil {
			return err
		}
		p.inserted = append(p.inserted, row)
	}
	if updates {
		return p.planUpsert(upsert, target, unique, sent)
	}
	return nil
}

// mapColumns picks the tracked fields out of a map of values.
func (p *Plan) mapColumns(values map[string]any, allowed selection) map[int]any {
	columns := map[int]any{}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		column := key
		if f := p.model.schema.LookUpField(key); f != nil {
			column = f.DBName
		}
		if i := p.model.column(column); i != noField && allowed.allows(column) {
			columns[i] = values[key]
		}
	}
	return columns
}

func (p *Plan) structColumns(record reflect.Value, allowed selection) map[int]any {
	columns := map[int]any{}
	for i, f := range p.model.fields {
		given, zero := f.ValueOf(p.stmt.Context, record)
		switch {
		case !allowed.allows(f.DBName), zero && f.generated():
		case zero && f.DefaultValueInterface != nil:
			columns[i] = f.DefaultValueInterface
		default:
			columns[i] = given
		}
	}
	return columns
}

func (p *Plan) insertedRow(columns map[int]any, sent map[int]bool) (Row, error) {
	row := make(Row, len(p.model.fields))
	for i, f := range p.model.fields {
		given, ok := columns[i]
		named := slices.Contains(p.model.named, i)
		if !ok && !f.generated() && !sent[i] { // else it is the NULL of a map that lacks the column
			given = f.DefaultValueInterface
		}
		if named && !ok && (f.generated() || !sent[i]) {
			stored, known, err := p.leftOut(f)
			if err != nil {
				return nil, err
			} else if !known && !p.provisional {
				return nil, p.inStatement(f.unknown("is left to the database's default"))
			}
			given, p.Incomplete = stored, p.Incomplete || !known
		}
		if named && p.provisional && (ok || f.generated()) && isZero(given) && p.model.MayChange(p.stmt, Create) && !f.AutoIncrement {
			p.Incomplete = true // also a NULL, or a key with a default, may be set by a hook
		}
		v, err := p.assigned(i, given)
		if err != nil && named {
			return nil, err
		}
		row[i] = v
	}
	return row, nil
}

// assigned is the value that a statement writes to a field. A zero that a hook may
// yet replace is not locked until the hook has run.
func (p *Plan) assigned(i int, given any) (value, error) {
	v, err := p.value(p.model.fields[i], given)
	if p.provisional && isZero(given) && slices.Contains(p.model.named, i) && (err != nil || v.set) {
		p.Incomplete = true
		return value{}, nil
	}
	return v, err
}

func isZero(given any) bool { return given == nil || reflect.ValueOf(given).IsZero() }

func (p *Plan) value(f field, given any) (value, error) {
	v, err := f.value(given)
	if err == nil && slices.Contains(p.model.named, p.model.column(f.DBName)) {
		return p.asStored(f, v)
	}
	return v, p.inStatement(err)
}

// inStatement adds the statement's form to a field's error.
func (p *Plan) inStatement(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s of %s: %w", p.kind, p.model.schema.Name, err)
}
