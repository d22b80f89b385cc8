package applock

import (
	"context"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/write"
)

// Template is a name that every create, update and delete of a model locks, for each row
// that it touches, before and after the change. A model declares them with a method:
//
//	func (Line) AppLocks() []applock.Template {
//		return []applock.Template{{Name: "invoice:{InvoiceID}"}}
//	}
//
// The method is called once, on a zero value. Exec, Table without a model, and the
// database's cascades take no model locks. A lock at Save cannot protect an earlier
// read; use [WithRecordLock] for that.
type Template struct {
	// Name is text with placeholders, such as "invoice:{ID}". A placeholder names a field or
	// column, and fills a whole segment between colons. The result is the string that [Name] gives
	// for the same values. A NULL field, or a key that is not generated yet, gives no name.
	Name string
	// Mode is the mode in which writes lock the name. The default is Exclusive.
	Mode Mode
}

func declaredTemplates(record any) (templates []model.Template, ok bool) {
	declarer, ok := record.(interface{ AppLocks() []Template })
	if ok {
		for _, t := range declarer.AppLocks() {
			templates = append(templates, model.Template{Name: t.Name, Mode: lock.Mode(t.Mode)})
		}
	}
	return templates, ok
}

// NamesOf returns the sorted lock names that a model's templates give for a record, or a slice of
// records. It uses their current field values, and reads nothing from the database.
func NamesOf(db *gorm.DB, record any) ([]string, error) {
	p, err := pluginOf(db)
	if err != nil {
		return nil, err
	}
	m, err := p.locker.Models.OfRecord(db, record)
	if m == nil {
		return nil, err
	}
	rows, err := m.RowsOf(db.Statement.Context, record)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, l := range m.Locks(rows) {
		if err := lock.CheckName(l.Name); err != nil {
			return nil, err
		}
		names = append(names, l.Name)
	}
	return names, nil
}

// SkipModelLocks returns a context under which writes, with their associations and hooks,
// take no model locks. It is for imports and admin work. [Lock] scopes and the With
// functions still lock.
func SkipModelLocks(ctx context.Context) context.Context {
	return context.WithValue(ctx, write.SkipKey{}, true)
}
