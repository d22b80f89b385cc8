package model

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// Registry parses each model's templates once.
type Registry struct {
	// Declared calls a record's AppLocks method. It is not ok if that has the wrong type.
	Declared func(record any) (_ []Template, ok bool)

	known sync.Map // *schema.Schema to func() Declaration
	// tables has the schema of each known model with templates, by its table.
	tables sync.Map
}

// Declaration is what a schema locks.
type Declaration struct {
	// Model is nil if the schema has no templates.
	Model *Model
	Err   error
	// parents are its belongs-to and many-to-many relations to models with locks.
	parents  []*schema.Relationship
	children []childReference
}

// UsesNewKeys reports whether the model's generated keys can be part of a name.
func (d Declaration) UsesNewKeys() bool { return d.Model != nil || len(d.children) > 0 }

// Of returns a schema's declaration.
func (r *Registry) Of(s *schema.Schema) Declaration {
	known, ok := r.known.Load(s)
	if !ok {
		known, _ = r.known.LoadOrStore(s, sync.OnceValue(func() Declaration {
			m, err := r.parse(s)
			if m != nil {
				r.tables.Store(s.Table, s)
			}
			parents := slices.Concat(s.Relationships.BelongsTo, s.Relationships.Many2Many)
			return Declaration{m, err, slices.DeleteFunc(parents, func(r *schema.Relationship) bool { return !declares(r.FieldSchema) }), childReferences(s)}
		}))
	}
	return known.(func() Declaration)()
}

// OfRecord returns the templates of a record's model, or nil if it has none.
func (r *Registry) OfRecord(db *gorm.DB, record any) (*Model, error) {
	stmt := &gorm.Statement{DB: db}
	if err := stmt.Parse(record); err != nil {
		return nil, fmt.Errorf("%w: %T is not a model: %w", lock.ErrInvalid, record, err)
	}
	d := r.Of(stmt.Schema)
	return d.Model, d.Err
}

// OnTable returns the schema of a model with templates that is known to use a table, or nil.
func (r *Registry) OnTable(table string) *schema.Schema {
	known, _ := r.tables.Load(table)
	s, _ := known.(*schema.Schema)
	return s
}

func declares(s *schema.Schema) bool { return hasAppLocks(s.ModelType) }

func hasAppLocks(t reflect.Type) bool {
	_, ok := reflect.PointerTo(t).MethodByName("AppLocks")
	return ok
}

// embeddedDeclarers names the types with AppLocks that t embeds, at any depth.
func embeddedDeclarers(t reflect.Type, outer ...reflect.Type) (names []string) {
	for i := range t.NumField() {
		inner := t.Field(i).Type
		if inner.Kind() == reflect.Pointer {
			inner = inner.Elem()
		}
		switch {
		case !t.Field(i).Anonymous || slices.Contains(outer, inner):
		case hasAppLocks(inner):
			names = append(names, inner.Name())
		case inner.Kind() == reflect.Struct:
			names = append(names, embeddedDeclarers(inner, append(outer, t)...)...)
		}
	}
	return names
}

func (r *Registry) parse(s *schema.Schema) (*Model, error) {
	if !declares(s) {
		if names := embeddedDeclarers(s.ModelType); len(names) > 0 {
			return nil, fmt.Errorf("%w: model %s embeds %s, whose AppLocks Go does not promote; give it an AppLocks of its own",
				lock.ErrInvalid, s.Name, strings.Join(names, " and "))
		}
		return nil, nil
	}
	zero := reflect.New(s.ModelType)
	for i := range s.ModelType.NumField() {
		if value := zero.Elem().Field(i); s.ModelType.Field(i).Anonymous && value.Kind() == reflect.Pointer && value.CanSet() {
			value.Set(reflect.New(value.Type().Elem())) // the method may be promoted through it
		}
	}
	templates, ok := r.Declared(zero.Interface())
	if !ok {
		return nil, fmt.Errorf("%w: the AppLocks of model %s must be a func() []applock.Template", lock.ErrInvalid, s.Name)
	} else if len(templates) == 0 {
		return nil, nil
	}
	return Parse(s, templates)
}

// ParentLocks are the names of the associated records that a create or update will save. Each
// such save locks for itself, but in the order of the fields; asking for them with the
// statement's own names keeps the order of the names.
func (r *Registry) ParentLocks(stmt *gorm.Statement, kind Kind, d Declaration, skip func(*schema.Schema) bool) (locks []lock.Lock) {
	if len(d.parents) == 0 || kind == Delete {
		return nil
	}
	owner := stmt.Dest
	if kind == Update {
		owner = stmt.Model
	}
	for _, record := range gormx.Records(reflect.ValueOf(owner), stmt.Schema.ModelType) {
		for _, relation := range d.parents {
			related, zero := relation.Field.ValueOf(stmt.Context, record)
			if m := r.Of(relation.FieldSchema).Model; !zero && m != nil && !skip(m.schema) && selectionOf(stmt, kind == Create, kind == Update).allows(relation.Name) {
				rows, _ := m.rowsOf(stmt.Context, related, always) // their own save reports an error
				locks = append(locks, m.Locks(rows)...)
			}
		}
	}
	return locks
}
