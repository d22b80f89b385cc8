// Package model works out which names a GORM statement must lock, from its
// model's templates.
package model

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/gorm-applock/applock/internal/lock"
)

// Template is a declared name and its mode.
type Template struct {
	Name string
	Mode lock.Mode
}

// Model is a schema with its parsed templates.
type Model struct {
	schema    *schema.Schema
	templates []template

	// fields are the columns of a Row: the primary key, then the templates' others.
	fields []field
	// These index fields.
	keys  []int // the primary key
	named []int // what the templates use

	unique *uniqueKeys
	// columns has, for each table that was asked about, a map[string]column by lower-case name.
	columns *sync.Map
}

type template struct {
	text     string
	segments []segment
	// fields are those of the segments.
	fields []int
	mode   lock.Mode
}

// segment is a literal, or the field at an index.
type segment struct {
	literal string
	field   int
}

const noField = -1

// Parse checks templates against their schema.
func Parse(s *schema.Schema, templates []Template) (*Model, error) {
	m := &Model{schema: s, columns: new(sync.Map), unique: &uniqueKeys{tagged: sync.OnceValue(func() [][]*schema.Field { return taggedKeys(s) })}}
	for _, f := range s.PrimaryFields {
		m.keys = append(m.keys, m.track(f))
	}
	for _, t := range templates {
		parsed, err := m.parse(t)
		if err != nil {
			return nil, fmt.Errorf("%w: template %q of model %s: %w", lock.ErrInvalid, t.Name, s.Name, err)
		}
		m.templates = append(m.templates, parsed)
	}
	return m, nil
}

func (m *Model) parse(t Template) (template, error) {
	if t.Mode >= lock.Requestable {
		return template{}, fmt.Errorf("mode %s cannot be requested", t.Mode)
	}
	if err := lock.CheckName(t.Name); err != nil {
		return template{}, errors.New(strings.TrimPrefix(err.Error(), lock.ErrInvalid.Error()+": "))
	}
	parsed := template{text: t.Name, mode: t.Mode}
	for text := range strings.SplitSeq(t.Name, ":") {
		if !strings.ContainsAny(text, "{}") {
			parsed.segments = append(parsed.segments, segment{literal: lock.Text(text), field: noField})
			continue
		}
		name, opened := strings.CutPrefix(text, "{")
		name, closed := strings.CutSuffix(name, "}")
		if !opened || !closed || strings.ContainsAny(name, "{}") {
			return template{}, fmt.Errorf("stray brace in %q: a placeholder fills a whole segment, as in invoice:{ID}", text)
		}
		f, err := m.fieldNamed(name)
		if err != nil {
			return template{}, err
		}
		i := m.track(f)
		if err := m.fields[i].unnameable; err != nil {
			return template{}, fmt.Errorf("field %s %w", f.Name, err)
		}
		if !slices.Contains(m.named, i) {
			m.named = append(m.named, i)
		}
		parsed.segments, parsed.fields = append(parsed.segments, segment{field: i}), append(parsed.fields, i)
	}
	return parsed, nil
}

// fieldNamed finds a field by its column, or by its name as Go does. GORM's own look-up would
// take the ID of an embedded struct for the model's.
func (m *Model) fieldNamed(name string) (*schema.Field, error) {
	if f := m.schema.FieldsByDBName[name]; f != nil {
		return f, nil
	}
	candidates := slices.DeleteFunc(slices.Clone(m.schema.Fields), func(f *schema.Field) bool { return f.Name != name || f.DBName == "" })
	if own, ok := m.schema.ModelType.FieldByName(name); ok {
		var path []string
		for depth := range own.Index {
			path = append(path, m.schema.ModelType.FieldByIndex(own.Index[:depth+1]).Name)
		}
		candidates = slices.DeleteFunc(candidates, func(f *schema.Field) bool { return !slices.Equal(f.BindNames, path) })
	}
	switch len(candidates) {
	case 0:
		return nil, fmt.Errorf("field %q is not one of its columns", name)
	case 1:
		return candidates[0], nil
	default:
		return nil, fmt.Errorf("field %q is in several embedded structs; use the column's name", name)
	}
}

func (m *Model) track(f *schema.Field) int {
	if i := m.column(f.DBName); i != noField {
		return i
	}
	m.fields = append(m.fields, newField(f))
	return len(m.fields) - 1
}

// column finds a tracked field as the database would.
func (m *Model) column(name string) int {
	f := m.fieldOfColumn(name)
	return slices.IndexFunc(m.fields, func(tracked field) bool { return f != nil && tracked.DBName == f.DBName })
}

// fieldOfColumn finds a field whatever the column's case, quotes or table.
func (m *Model) fieldOfColumn(name string) *schema.Field {
	if f, exact := m.schema.FieldsByDBName[name]; exact {
		return f
	}
	name = strings.Trim(name[strings.LastIndexByte(name, '.')+1:], "`\"[] ")
	if i := slices.IndexFunc(m.schema.DBNames, func(column string) bool { return strings.EqualFold(column, name) }); i >= 0 {
		return m.schema.FieldsByDBName[m.schema.DBNames[i]]
	}
	return nil
}

// FirstTemplate is the text of the first template.
func (m *Model) FirstTemplate() string { return m.templates[0].text }

// all indexes every field.
func (m *Model) all() []int {
	all := make([]int, len(m.fields))
	for i := range all {
		all[i] = i
	}
	return all
}

func (m *Model) qualified(field int) clause.Column {
	return clause.Column{Table: clause.CurrentTable, Name: m.fields[field].DBName}
}

func (m *Model) namesAreTrusted() bool {
	return !slices.ContainsFunc(m.named, func(i int) bool { return !m.fields[i].trusted })
}

func (m *Model) keysAreNameable() bool {
	return len(m.keys) > 0 && !slices.ContainsFunc(m.keys, func(i int) bool { return m.fields[i].unnameable != nil })
}

// appendLocks adds the names that row yields.
func (m *Model) appendLocks(locks []lock.Lock, row Row) []lock.Lock {
	for _, t := range m.templates {
		if name, ok := t.name(row); ok {
			locks = append(locks, lock.Lock{Key: lock.Key{Name: name}, Mode: t.mode})
		}
	}
	return locks
}

func (t template) name(row Row) (string, bool) {
	var name strings.Builder
	for i, s := range t.segments {
		if i > 0 {
			name.WriteByte(':')
		}
		if s.field == noField {
			name.WriteString(s.literal)
		} else if v := row[s.field]; v.set {
			name.WriteString(v.segment)
		} else {
			return "", false
		}
	}
	return name.String(), true
}

// Locks returns the names of rows, sorted and with no principal.
func (m *Model) Locks(rows []Row) []lock.Lock {
	var locks []lock.Lock
	for _, row := range rows {
		locks = m.appendLocks(locks, row)
	}
	return lock.Normalize(locks)
}
