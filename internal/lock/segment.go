package lock

import (
	"database/sql/driver"
	"encoding/hex"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// MaxNameBytes is the longest resource name.
const MaxNameBytes = 4096

// ErrNull is Segment's answer for a nil or NULL value.
var ErrNull = errors.New("nil or NULL has no name")

var (
	escaper   = strings.NewReplacer("%", "%25", ":", "%3A")
	uuidShape = regexp.MustCompile(`^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)
)

// maxIndirections ends the walk through a pointer or Valuer that leads to itself.
const maxIndirections = 16

// Text spells text as one segment of a name.
func Text(text string) string {
	return escaper.Replace(norm.NFC.String(text))
}

// Segment spells a value as one segment of a name. The format never changes.
func Segment(value any) (string, error) {
	v := reflect.ValueOf(value)
	for range maxIndirections {
		switch {
		case !v.IsValid():
			return "", ErrNull
		case v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface:
			v = v.Elem()
			continue
		}
		if id, ok := UUID(v); ok {
			return id, nil
		}
		if id, ok := validUUID(v); ok {
			return id, nil
		}
		valuer, ok := implementation[driver.Valuer](v)
		if !ok {
			return plainSegment(v)
		}
		inner, err := valuer.Value()
		if err != nil {
			return "", fmt.Errorf("%s: %w", v.Type(), err)
		}
		v = reflect.ValueOf(inner)
	}
	return "", fmt.Errorf("%T leads to no value", value)
}

func plainSegment(v reflect.Value) (string, error) {
	switch {
	case v.Kind() == reflect.String:
		return Text(v.String()), nil
	case v.CanInt():
		return strconv.FormatInt(v.Int(), 10), nil
	case v.CanUint():
		return strconv.FormatUint(v.Uint(), 10), nil
	case v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8:
		return hex.EncodeToString(v.Bytes()), nil
	default:
		return "", fmt.Errorf("%s has no stable spelling; use text, an integer, a UUID or bytes", v.Type())
	}
}

// UUID spells a 16-byte array whose String method is shaped like a UUID.
func UUID(v reflect.Value) (string, bool) {
	if v.Kind() != reflect.Array || v.Len() != 16 || v.Type().Elem().Kind() != reflect.Uint8 {
		return "", false
	}
	stringer, ok := implementation[fmt.Stringer](v)
	if !ok {
		return "", false
	}
	id := stringer.String()
	return strings.ToLower(id), uuidShape.MatchString(id)
}

// validUUID spells the UUID in a struct like sql.Null. Its Value may give the bytes in another order.
func validUUID(v reflect.Value) (string, bool) {
	if v.Kind() != reflect.Struct || v.NumField() != 2 || !v.Field(0).CanInterface() {
		return "", false
	}
	if valid := v.Type().Field(1); valid.Name != "Valid" || valid.Type.Kind() != reflect.Bool || !v.Field(1).Bool() {
		return "", false
	}
	return UUID(v.Field(0))
}

// implementation finds I on v whether its methods take a value or a pointer, so
// that x and &x are spelled alike.
func implementation[I any](v reflect.Value) (I, bool) {
	if v.Type().PkgPath() == "" && v.Kind() != reflect.Struct {
		var none I
		return none, false
	}
	pointer := reflect.New(v.Type())
	pointer.Elem().Set(v)
	return reflect.TypeAssert[I](pointer)
}

// Unusable returns a name that CheckName refuses with the given reason.
func Unusable(reason error) string {
	return unusableMark + reason.Error()
}

const unusableMark = "\x00unusable: "

// CheckName refuses what is not a resource name.
func CheckName(name string) error {
	if _, reason, found := strings.Cut(name, unusableMark); found {
		return fmt.Errorf("%w: %s", ErrInvalid, reason)
	}
	switch {
	case name == "":
		return fmt.Errorf("%w: the resource name is empty", ErrInvalid)
	case len(name) > MaxNameBytes:
		return fmt.Errorf("%w: resource name %.40q... has %d bytes; the limit is %d", ErrInvalid, name, len(name), MaxNameBytes)
	case !utf8.ValidString(name):
		return fmt.Errorf("%w: resource name %.80q is not valid UTF-8", ErrInvalid, name)
	case strings.ContainsRune(name, 0):
		return fmt.Errorf("%w: resource name %.80q contains NUL", ErrInvalid, name)
	}
	return nil
}
