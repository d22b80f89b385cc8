package txstate

import (
	"database/sql"
	"errors"
	"regexp"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
)

var takesRowLocks = regexp.MustCompile(`(?i)\b(update|share|insert|replace|delete)\b`)

// Guard wraps a callback that sends SQL. In a transaction it sends that through the wrapper, and
// notes how it went.
func Guard(next gormx.Callback) gormx.Callback {
	return func(db *gorm.DB) {
		if db.Error != nil || db.DryRun || !gormx.InTransaction(db) {
			next(db)
			return
		}
		ref := Use(db.Config, db.Statement.ConnPool)
		if ref.Record == nil {
			next(db)
			return
		}
		defer ref.Done()
		if ref.currentRules().RollsBackUnseen {
			_ = db.AddError(ref.Verify())
		}
		if db.Error != nil {
			gormx.FailRow(db)
			return
		}
		defer ref.wrap(db.Statement).Remove(db.Statement)
		next(db)
		ref.noteOutcome(db)
	}
}

func (r *Record) noteOutcome(db *gorm.DB) {
	if db.Error != nil && !errors.Is(db.Error, gorm.ErrRecordNotFound) {
		r.NoteError(db.Error)
		db.Error = r.explainStale(db.Error)
	} else if rows, ok := db.Statement.Dest.(*sql.Rows); ok && rows != nil {
		r.noteRows(r.failureOf(rows))
	} else if _, ok := db.Statement.Dest.(*sql.Row); ok && takesRowLocks.MatchString(db.Statement.SQL.String()) {
		r.NoteError(errRowUnseen)
	}
}
