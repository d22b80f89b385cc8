package model

import (
	"context"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/gorm-applock/applock/internal/gormx"
)

// Row holds a value for each of a Model's fields.
type Row []value

// value is one column of a row. The zero value yields no name: it is NULL, or
// not known yet.
type value struct {
	set     bool
	raw     any // of the field's own type
	segment string
	// id tells values apart that give the same segment, as text in NFC and NFD does.
	id string
	// fingerprint is set if the value was read; see engine.RowReader.
	fingerprint string
}

// text is the same for rows that have the same values in these fields.
func (r Row) text(fields []int) string {
	var text strings.Builder
	for _, i := range fields {
		if r[i].set {
			text.WriteString(strconv.Quote(r[i].id))
		}
		text.WriteByte(':')
	}
	return text.String()
}

func (r Row) has(fields []int) bool {
	return !slices.ContainsFunc(fields, func(i int) bool { return !r[i].set })
}

// distinct keeps the first of the rows that have the same values in the fields.
func distinct(rows []Row, fields []int) []Row {
	seen := make(map[string]bool, len(rows))
	return slices.DeleteFunc(slices.Clone(rows), func(row Row) bool {
		text := row.text(fields)
		repeated := seen[text]
		seen[text] = true
		return repeated
	})
}

// rowOf reads a struct. A zero field is left unset if skipZero says so.
func (m *Model) rowOf(ctx context.Context, record reflect.Value, skipZero func(field) bool) (Row, error) {
	row := make(Row, len(m.fields))
	for i, f := range m.fields {
		given, zero := f.ValueOf(ctx, record)
		if zero && skipZero(f) {
			continue
		}
		var err error
		if row[i], err = f.value(given); err != nil {
			return nil, err
		}
	}
	return row, nil
}

func always(field) bool { return true }

func (m *Model) records(v reflect.Value) []reflect.Value { return gormx.Records(v, m.schema.ModelType) }

// RowsOf reads the struct or slice in record as it stands. A zero key counts as
// yet to be generated.
func (m *Model) RowsOf(ctx context.Context, record any) ([]Row, error) {
	return m.rowsOf(ctx, record, func(f field) bool { return f.PrimaryKey && (f.generated() || len(m.keys) == 1) })
}

func (m *Model) rowsOf(ctx context.Context, record any, skipZero func(field) bool) ([]Row, error) {
	var rows []Row
	for _, r := range m.records(reflect.ValueOf(record)) {
		row, err := m.rowOf(ctx, r, skipZero)
		if err != nil {
			return nil, err
		}
		rows = append(rows, row)
	}
	return rows, nil
}
