package model

import (
	"reflect"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// NewKeys are the records of a create whose keys the database is about to generate.
type NewKeys struct {
	stmt    *gorm.Statement
	key     *schema.Field
	records []reflect.Value
	// all is the number of the create's records.
	all int
}

// NewKeysOf is called before the SQL of a create.
func NewKeysOf(stmt *gorm.Statement) NewKeys {
	s := stmt.Schema
	k := NewKeys{stmt: stmt, key: s.PrioritizedPrimaryField}
	// The default of a part of a key need not be new.
	if k.key != nil && (field{Field: k.key}).generated() && (k.key.AutoIncrement || len(s.PrimaryFields) == 1) {
		all := gormx.Records(stmt.ReflectValue, s.ModelType)
		k.all, k.records = len(all), slices.DeleteFunc(all, func(record reflect.Value) bool {
			_, zero := k.key.ValueOf(stmt.Context, record)
			return !zero || !record.CanAddr()
		})
	}
	return k
}

// Any reports whether there is such a record.
func (k NewKeys) Any() bool { return len(k.records) > 0 }

// AreTheTarget reports whether the create's ON CONFLICT goes by the new keys.
func (k NewKeys) AreTheTarget() bool {
	upsert, _ := k.stmt.Clauses["ON CONFLICT"].Expression.(clause.OnConflict)
	return slices.ContainsFunc(upsert.Columns, func(c clause.Column) bool { return c.Name == k.key.DBName })
}

// Reset clears the keys that a failed try has set.
func (k NewKeys) Reset() {
	for _, record := range k.records {
		k.key.ReflectValueOf(k.stmt.Context, record).SetZero()
	}
}

// GeneratedNames returns, after a create that only inserted, the names that its records and their
// children make from the new keys.
func (r *Registry) GeneratedNames(k NewKeys, d Declaration) (names []lock.Lock) {
	if k.stmt.RowsAffected != int64(k.all) { // GORM may have given a key to the wrong record
		return nil
	} else if !OnOwnTable(k.stmt) { // the model's table may have had the key for long
		return nil
	}
	add := func(m *Model, f *schema.Field, row Row) {
		for _, t := range m.templates {
			if name, ok := t.name(row); ok && slices.Contains(t.fields, m.column(f.DBName)) {
				names = append(names, lock.Lock{Key: lock.Key{Name: name}})
			}
		}
	}
	for _, record := range k.records {
		key, zero := k.key.ValueOf(k.stmt.Context, record)
		if zero {
			continue
		}
		if d.Model != nil {
			if row, err := d.Model.rowOf(k.stmt.Context, record, always); err == nil {
				add(d.Model, k.key, row)
			}
		}
		for _, reference := range d.children {
			m := r.Of(reference.relation.FieldSchema).Model
			if m == nil {
				continue
			}
			if i := m.column(reference.foreignKey.DBName); i != noField {
				row := make(Row, len(m.fields))
				row[i], _ = m.fields[i].value(key) // the child's own create reports an error
				add(m, reference.foreignKey, row)
			}
		}
	}
	return names
}

// childReference is a foreign key to a model's primary key, in a model with locks.
type childReference struct {
	relation   *schema.Relationship
	foreignKey *schema.Field
}

func childReferences(s *schema.Schema) (children []childReference) {
	for _, relation := range slices.Concat(s.Relationships.HasOne, s.Relationships.HasMany) {
		for _, reference := range relation.References {
			// The foreign key of a polymorphic child has the same values for other parents.
			if reference.PrimaryKey != nil && reference.PrimaryKey == s.PrioritizedPrimaryField && relation.Polymorphic == nil && declares(relation.FieldSchema) {
				children = append(children, childReference{relation, reference.ForeignKey})
			}
		}
	}
	return children
}
