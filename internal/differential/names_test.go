package differential

import (
	"cmp"
	"reflect"
	"slices"
	"strings"

	mssql "github.com/microsoft/go-mssqldb"

	"github.com/gorm-applock/applock"
)

// unlocked lists the names of changed rows, before and after the change, that held denies.
func (s *schema) unlocked(before, after rows, held func(applock.Claim) bool) (names []string) {
	old := before.without(after)
	for i, r := range before.changes(after) {
		for _, template := range r.record.Interface().(declarer).AppLocks() {
			name, ok := s.nameOf(template.Name, r.record)
			spellings := []string{name}
			if s.key.padded && i >= len(old) {
				// A new value is locked as the statement spells it, which the column does not keep.
				trimmed := strings.TrimRight(name, " ")
				spellings = append(spellings, trimmed, trimmed+" ")
			}
			if ok && !slices.ContainsFunc(spellings, func(name string) bool {
				return held(applock.Claim{Resource: name, Mode: cmp.Or(template.Mode, applock.Exclusive)})
			}) {
				names = append(names, name)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// nameOf fills in a template without the plugin's own code for that. A NULL yields no name,
// and nor does a generated key: the tables start each statement with none.
func (s *schema) nameOf(template string, record reflect.Value) (name string, ok bool) {
	segments := strings.Split(template, ":")
	var parts []any
	for _, segment := range segments[1:] {
		if !strings.HasPrefix(segment, "{") {
			parts = append(parts, segment)
			continue
		}
		value := reflect.Indirect(field(record, strings.Trim(segment, "{}")))
		if !value.IsValid() || s.key.generated && value.CanInt() && value.Int() >= firstGenerated {
			return "", false
		}
		if guid, ok := value.Interface().(mssql.NullUniqueIdentifier); ok {
			value = reflect.ValueOf(guid.UUID) // one GUID has one name
		}
		parts = append(parts, value.Interface())
	}
	return applock.Name(segments[0], parts...), true
}

// field finds a record's own or extra field.
func field(record reflect.Value, name string) reflect.Value {
	if f := record.FieldByName(name); f.IsValid() {
		return f
	}
	return record.FieldByName("Extra").FieldByName(name)
}
