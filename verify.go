package applock

import (
	"database/sql"
	"errors"
	"regexp"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// On some engines a failed statement can end the transaction unnoticed, and later ones would
// then commit one by one, without the locks. So after a failure the plugin asks the server.

var (
	errEndedByServer = errors.New("the server has ended it, by a rollback or by the implicit commit of DDL")
	errRowUnseen     = errors.New("a statement run with Row failed")
	takesRowLocks    = regexp.MustCompile(`(?i)\b(update|share|insert|replace|delete)\b`)
)

// verifyAround keeps the named callback's statement from running once t is doomed, and notes
// how it went.
func (p *Plugin) verifyAround(c replacer, traits *engine.Traits, name string) error {
	if traits.InTransaction == nil {
		return nil
	}
	return wrap(c, name, func(next callback) callback {
		return func(db *gorm.DB) {
			t := p.transactionOn(db.Statement.ConnPool)
			if t == nil || db.Error != nil || db.DryRun {
				next(db)
			} else if db.AddError(t.verify()) != nil {
				gormx.FailRow(db)
			} else {
				next(db)
				t.noteOutcome(db)
			}
		}
	})
}

func (t *transaction) noteOutcome(db *gorm.DB) {
	if err := db.Error; err != nil && !errors.Is(err, gorm.ErrRecordNotFound) {
		t.suspect(func() error { return err })
	} else if rows, ok := db.Statement.Dest.(*sql.Rows); ok && rows != nil {
		t.suspect(rows.Err)
	} else if _, ok := db.Statement.Dest.(*sql.Row); ok && takesRowLocks.MatchString(db.Statement.SQL.String()) {
		t.suspect(func() error { return errRowUnseen }) // a Row keeps the error of its Scan to itself
	}
}

// suspect has verify look at the outcome of a statement.
func (t *transaction) suspect(lastErr func() error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastErr = lastErr
}

// verify returns why t cannot go on, if it cannot.
func (t *transaction) verify() error {
	t.mu.Lock()
	lastErr := t.lastErr
	t.lastErr = nil
	t.mu.Unlock()
	if inTransaction := t.pool.traits.InTransaction; inTransaction != nil && lastErr != nil {
		if err := lastErr(); err != nil {
			ctx, cancel := cleanupContext(t.ctx)
			defer cancel()
			if !inTransaction(ctx, t.server, t.pool.engine.Classify(err)) {
				t.abort(lock.Wrap(errEndedByServer, err), false)
			}
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.doom
}
