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
//
// A field may be text, an integer, a UUID or bytes, also in a pointer, a sql.Null or a
// driver.Valuer. A field that a create leaves out is named by its column's default. The plugin asks
// the database for defaults and types once, so restart after a migration that changes them. A name
// from a key that the transaction has just generated needs no lock, and does not count towards
// [MaxLocks].
//
// A struct may be partial or old, so a write trusts only an integer or UUID primary key. It reads
// other template fields from the table, locks the names, and checks the rows again. It may then
// find that it lacks a name, because a hook has set a field or another writer has moved a row. A
// statement on its own rolls back and asks again, until [Timeout]; its hooks run once, and a
// repeated upsert can leave a gap in an auto-increment. In your transaction it can only add names.
// If it has already changed rows there, it returns [ErrStaleSnapshot] and the transaction is rolled
// back. A statement counts as in a transaction once a hook or callback may have used tx. To see
// that, the plugin wraps tx.Statement.ConnPool, which is then no *sql.Tx.
//
// In a transaction, a read with clause.Locking first takes the names of its rows: in the templates'
// modes for UPDATE, and [Shared] for SHARE. With NOWAIT a busy name is [ErrTimeout] at once, and
// SKIP LOCKED skips its rows. If the read cannot take the names, as when there are more than
// MaxLocks, it runs with row locks only.
//
// Rarer limits:
//
//   - GORM sends a clause.Association update of a many-to-many relation without a model, so it
//     takes no model locks.
//   - Names are taken before another plugin's callback adds a condition, such as a tenant's, so a
//     write can wait for rows that it will not touch. Register that callback
//     Before("applock:lock").
//   - A plugin that gives each statement a pool with Commit, as go-gorm/sharding does, cannot be
//     used with model locks. [Check] says so.
//   - On MySQL, concurrent upserts of one new unique key inside transactions can time out. First
//     lock that key, such as Name("email", address).
//   - On MySQL, a write in a transaction, or an update with before-hooks, is checked with a locking
//     read. If its condition is not the primary key, that can deadlock with inserts. Write by key.
//   - On MySQL, a write in an open transaction first reads its rows on a spare connection. With
//     none free, and after an earlier write, that read starts your snapshot. Take the names at the
//     start.
//   - On SQL Server the check reads with UPDLOCK, so even with optimized locking it waits for the
//     writers of all the rows that it scans. Index the write's condition.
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
