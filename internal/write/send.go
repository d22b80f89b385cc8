package write

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// Send wraps the callback that sends a write's SQL. It locks the names that the statement has
// gained since it was opened, and has the SQL touch only rows whose names are held.
func (l *Locker) Send(kind model.Kind, next gormx.Callback) gormx.Callback {
	return func(db *gorm.DB) {
		stmt := db.Statement
		if db.DryRun || db.Error != nil {
			if probe, ok := stmt.Context.Value(probeKey{}).(func(*gorm.DB)); ok {
				probe(db)
			} else {
				next(db)
			}
			return
		}
		d := l.declarationFor(stmt, kind)
		var keys model.NewKeys
		if kind == model.Create && d.UsesNewKeys() {
			keys = model.NewKeysOf(stmt)
		}
		var metStoredRows bool
		var plan *model.Plan
		switch s := statementOf(db); {
		case s != nil && s.model != nil:
			s.send(db, next, keys)
			if s.rows != nil {
				plan, metStoredRows = s.rows.plan, s.rows.stored.Count > 0
			}
		case d.Model != nil || d.Err != nil:
			metStoredRows = l.report(db, kind, d, next)
		default:
			next(db)
			l.follow(db, kind)
		}
		countWrite(stmt)
		if keys.Any() && db.Error == nil && !metStoredRows {
			l.noteGenerated(db, d, keys, plan)
		}
	}
}

// countWrite is called as a write starts and as it ends. It tells the other statements of the
// transaction that rows may have changed.
func countWrite(stmt *gorm.Statement) {
	if t := txn.On(stmt.ConnPool); t != nil {
		t.Writes.Add(1)
	}
}

func (s *statement) send(db *gorm.DB, next gormx.Callback, keys model.NewKeys) {
	s.ranSQL = true
	removed := s.tracked.Remove(s.stmt)
	s.canBeginAgain = removed && !s.tracked.Used.Load()
	if removed && s.kind != model.Create && (!s.canBeginAgain || model.CountConditions(s.stmt) > s.conditions) {
		s.locker.narrowed.Store(s.model, s.canBeginAgain)
	}
	if err := s.model.CheckForm(s.stmt, s.kind); err != nil {
		s.fail(db, err)
	} else if s.kind != model.Create && s.model.HasFields() {
		s.repeat(db, &conditional{statement: s, next: next})
	} else {
		s.repeat(db, &unconditional{statement: s, next: next, keys: keys})
	}
}
