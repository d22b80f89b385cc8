package gormx

import (
	"maps"
	"reflect"

	"gorm.io/gorm"
	"gorm.io/gorm/callbacks"
)

// Scratch is an empty statement on stmt's table, which sends nothing.
func Scratch(stmt *gorm.Statement) *gorm.Statement {
	q := stmt.DB.Session(&gorm.Session{NewDB: true, Initialized: true, DryRun: true, SkipHooks: true}).Statement
	q.Schema, q.Table, q.TableExpr, q.Unscoped, q.Error = stmt.Schema, stmt.Table, stmt.TableExpr, stmt.Unscoped, nil
	for key, value := range stmt.Settings.Range {
		q.Settings.Store(key, value)
	}
	return q
}

// ScratchWithClauses is Scratch with stmt's clauses.
func ScratchWithClauses(stmt *gorm.Statement) *gorm.Statement {
	q := Scratch(stmt)
	maps.Copy(q.Clauses, stmt.Clauses)
	return q
}

var dryUpdate, dryDelete = callbacks.Update(&callbacks.Config{}), callbacks.Delete(&callbacks.Config{})

// PreviewUpdate returns a statement with the conditions that an update would have if it were built
// now. GORM's own code works them out, on copies of the records, as it changes them.
func PreviewUpdate(stmt *gorm.Statement) *gorm.Statement {
	q := Scratch(stmt)
	q.Model, q.Dest = keysOf(stmt, stmt.Model), map[string]any{"applock_preview": nil}
	return preview(stmt, q, q.Model, dryUpdate)
}

// PreviewDelete is PreviewUpdate for a delete.
func PreviewDelete(stmt *gorm.Statement) *gorm.Statement {
	q := Scratch(stmt)
	q.Dest = keysOf(stmt, stmt.Dest)
	q.Model = q.Dest
	if stmt.ReflectValue.CanAddr() && stmt.Dest != stmt.Model {
		q.Model = keysOf(stmt, stmt.Model)
	}
	return preview(stmt, q, q.Dest, dryDelete)
}

func preview(stmt, q *gorm.Statement, records any, build Callback) *gorm.Statement {
	maps.Copy(q.Clauses, stmt.Clauses)
	q.ReflectValue = reflect.ValueOf(records).Elem()
	build(q.DB)
	q.BuildClauses = stmt.BuildClauses
	return q
}

// keysOf returns a pointer to a record, or a slice of them, with nothing but the keys of those in value.
func keysOf(stmt *gorm.Statement, value any) any {
	s := stmt.Schema
	records := Records(reflect.ValueOf(value), s.ModelType)
	copies := reflect.New(reflect.SliceOf(s.ModelType))
	copies.Elem().Set(reflect.MakeSlice(copies.Elem().Type(), max(len(records), 1), max(len(records), 1)))
	for i, record := range records {
		for _, f := range s.PrimaryFields {
			if _, zero := f.ValueOf(stmt.Context, record); !zero {
				f.ReflectValueOf(stmt.Context, copies.Elem().Index(i)).Set(f.ReflectValueOf(stmt.Context, record))
			}
		}
	}
	if kind := indirect(reflect.ValueOf(value)).Kind(); kind == reflect.Slice || kind == reflect.Array {
		return copies.Interface()
	}
	return copies.Elem().Index(0).Addr().Interface()
}

func indirect(v reflect.Value) reflect.Value {
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	return v
}

// Records lists the structs of a type in v, which may be one or a slice.
func Records(v reflect.Value, of reflect.Type) (found []reflect.Value) {
	switch v = indirect(v); v.Kind() {
	case reflect.Struct:
		if v.Type() == of {
			found = append(found, v)
		}
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			found = append(found, Records(v.Index(i), of)...)
		}
	}
	return found
}
