package model

import (
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/gorm-applock/applock/internal/lock"
)

type field struct {
	*schema.Field
	// unnameable says why a template cannot use the field.
	unnameable error
	integer    bool
	// trusted: an integer or UUID key has one spelling, so a statement's own value
	// names the stored row.
	trusted bool
	// asText is set once its column is known to need that; see engine.RowReader.
	asText *atomic.Pointer[string]
}

func newField(f *schema.Field) field {
	zero := reflect.New(f.IndirectFieldType)
	_, isUUID := lock.UUID(zero.Elem())
	_, isValuer := zero.Interface().(driver.Valuer)
	_, isExpression := zero.Interface().(gorm.Valuer)
	_, plainErr := lock.Segment(zero.Interface())
	tracked := field{Field: f, integer: !isValuer && (zero.Elem().CanInt() || zero.Elem().CanUint()), asText: new(atomic.Pointer[string])}
	switch {
	case f.Serializer != nil || isExpression || (!isValuer && plainErr != nil) ||
		slices.Contains([]schema.DataType{schema.Bool, schema.Float, schema.Time}, f.GORMDataType):
		tracked.unnameable = fmt.Errorf("has the unsupported type %s; use text, an integer, a UUID or bytes", f.FieldType)
	case f.AutoCreateTime > 0 || f.AutoUpdateTime > 0 || (!f.PrimaryKey && !f.Creatable && !f.Updatable):
		tracked.unnameable = errors.New("is set by GORM or the database, so its value is not known before the write")
	default:
		tracked.trusted = f.PrimaryKey && (tracked.integer || isUUID)
	}
	return tracked
}

// textFormat is how to select the field's column.
func (f field) textFormat() string {
	if format := f.asText.Load(); format != nil {
		return *format
	}
	return "%s"
}

// scanTarget is where to read the field's column. Only GORM can read one with a serializer.
func (f field) scanTarget() any {
	if f.Serializer != nil || (f.unnameable != nil && !f.PrimaryKey) {
		return new(any)
	}
	return reflect.New(reflect.PointerTo(f.IndirectFieldType)).Interface()
}

// value turns what a statement gives for the field into what the table will hold.
func (f field) value(given any) (value, error) {
	if isSQL(given) {
		return value{}, f.unknown("is set by an SQL expression")
	}
	v := reflect.ValueOf(given)
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	if !v.IsValid() || (v.Kind() == reflect.Slice && v.IsNil()) {
		return value{}, nil
	}
	given = v.Interface()
	if f.unnameable != nil {
		if t, ok := given.(time.Time); ok {
			return value{set: true, raw: t, id: t.UTC().String()}, nil
		}
		return value{set: true, raw: parameter(given), id: fmt.Sprint(given)}, nil
	}
	if v.Type() != f.IndirectFieldType {
		converted, err := f.convert(given)
		if err != nil {
			return value{}, f.unknown(fmt.Sprintf("is given a %T, which is no %s", given, f.IndirectFieldType))
		}
		given = converted
	}
	segment, err := lock.Segment(given)
	if errors.Is(err, lock.ErrNull) {
		return value{}, nil
	} else if err != nil {
		return value{}, fmt.Errorf("%w: field %s of model %s: %w", lock.ErrInvalid, f.Name, f.Schema.Name, err)
	}
	known := value{set: true, raw: parameter(given), segment: segment, id: segment}
	if strings.EqualFold(string(f.DataType), "uuid") || strings.EqualFold(string(f.DataType), "uniqueidentifier") {
		known.segment = strings.ToLower(segment) // as the column will give it back
		known.id = known.segment
	} else if !f.integer {
		sent, _ := driver.DefaultParameterConverter.ConvertValue(known.raw)
		if text, ok := sent.(string); ok && lock.Text(text) == segment {
			known.id = text
		}
	}
	return known, nil
}

// parameter points to a value whose Value method needs a pointer.
func parameter(v any) any {
	pointer := reflect.New(reflect.TypeOf(v))
	pointer.Elem().Set(reflect.ValueOf(v))
	_, byValue := v.(driver.Valuer)
	if valuer, ok := pointer.Interface().(driver.Valuer); ok && !byValue {
		return valuer
	}
	return v
}

func isSQL(given any) bool {
	switch given.(type) {
	case clause.Expression, clause.Column, gorm.Valuer, *gorm.DB, []any:
		return true
	default:
		return false
	}
}

// convert does what the database does with, say, "7" for an integer column.
func (f field) convert(given any) (any, error) {
	sent, err := driver.DefaultParameterConverter.ConvertValue(given)
	if err != nil || sent == nil {
		return nil, err
	}
	switch v := sent.(type) {
	case bool, time.Time:
		return nil, errors.ErrUnsupported
	case float64: // as JSON has integers
		sent = int64(v)
		if float64(int64(v)) != v {
			return nil, errors.ErrUnsupported
		}
	}
	target := reflect.New(f.IndirectFieldType)
	if scanner, ok := target.Interface().(sql.Scanner); ok {
		err := scanner.Scan(sent)
		return target.Elem().Interface(), err
	}
	switch kind := target.Elem(); {
	case kind.CanInt():
		return scan[int64](sent)
	case kind.CanUint():
		return scan[uint64](sent)
	case kind.Kind() == reflect.String:
		return scan[string](sent)
	default:
		return scan[[]byte](sent)
	}
}

func scan[T any](sent driver.Value) (T, error) {
	var converted sql.Null[T]
	err := converted.Scan(sent)
	return converted.V, err
}

func (f field) unknown(reason string) error {
	return fmt.Errorf("%w: %s.%s is part of a lock name and %s; pass a plain value, or lock with WithAppLocks and write under SkipModelLocks",
		lock.ErrUnsupported, f.Schema.Name, f.Name, reason)
}

// generated reports whether the database fills the field when it is left zero.
func (f field) generated() bool {
	return f.HasDefaultValue && f.DefaultValueInterface == nil
}
