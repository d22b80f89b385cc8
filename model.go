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
// The method is called once, on a zero value. Table without a model, Exec and the
// database's own cascades bypass model locks, and a lock at Save cannot protect a read
// made before it: use [WithRecordLock] for that.
type Template struct {
	// Name gives the same string as [Name] does for the same values. A placeholder names a
	// field and fills a whole segment. A NULL field, or a key that the database has yet to
	// generate, yields no name.
	Name string
	// Mode is Exclusive if left zero.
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

// NamesOf returns the sorted names that the templates give for a record, or a slice of
// them, as it stands. It reads nothing from the database.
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
