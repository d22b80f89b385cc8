package txn

import (
	"database/sql"
	"errors"
	"fmt"
	"regexp"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// On some engines a failed statement can end the transaction unnoticed, and later ones would
// then commit one by one, without the locks. So after a failure the plugin asks the server.

var (
	errRowUnseen  = errors.New("a statement run with Row failed")
	takesRowLocks = regexp.MustCompile(`(?i)\b(update|share|insert|replace|delete)\b`)
)

// Guard wraps a callback that sends SQL. It keeps the statement out of a transaction that cannot
// commit, and off a connection on which the plugin is reading rows, and notes how it went.
func Guard(e engine.Engine, next gormx.Callback) gormx.Callback {
	prober, rollsBackUnseen := e.(engine.RollbackProber)
	return func(db *gorm.DB) {
		t := On(db.Statement.ConnPool)
		switch {
		case db.Error != nil || db.DryRun:
			next(db)
		case t == nil:
			if next(db); rollsBackUnseen {
				noteUnlockedOutcome(prober, db)
			}
		case rollsBackUnseen && db.AddError(t.Verify()) != nil:
			gormx.FailRow(db)
		default:
			defer gormx.Serialize(db.Statement, &t.busy)()
			next(db)
			t.noteOutcome(db)
		}
	}
}

func (t *Transaction) noteOutcome(db *gorm.DB) {
	if db.Error == nil {
		t.afterCommit.noteSQL(db.Statement.SQL.String())
	}
	if db.Error != nil && !errors.Is(db.Error, gorm.ErrRecordNotFound) {
		t.NoteError(db.Error)
	} else if rows, ok := db.Statement.Dest.(*sql.Rows); ok && rows != nil {
		t.setLastErr(rows.Err)
	} else if _, ok := db.Statement.Dest.(*sql.Row); ok && takesRowLocks.MatchString(db.Statement.SQL.String()) {
		t.NoteError(errRowUnseen) // a Row keeps the error of its Scan to itself
	}
}

// noteUnlockedOutcome remembers a rollback of a watched transaction that has no locks yet. Its own
// statements go on as in plain GORM, but it gets no lock, and no write of once or outbox.
func noteUnlockedOutcome(prober engine.RollbackProber, db *gorm.DB) {
	if db.Error == nil {
		return
	}
	pool, _ := gormx.Unwrap(db.Statement.ConnPool)
	fault := prober.Classify(db.Error)
	if w, ok := pool.(*watchedTx); ok && (fault == engine.Transient || fault == engine.Stale) {
		ctx, cancel := acquire.CleanupContext(db.Statement.Context)
		defer cancel()
		if !prober.InTransaction(ctx, engine.Conn{Pool: w, Config: db.Config}, fault) {
			gormx.Attach(w, &rolledBack{w, lock.Wrap(gormx.ErrEndedByServer, db.Error)})
		}
	}
}

// rolledBack is the guard of such a transaction.
type rolledBack struct {
	tx    gorm.Tx
	cause error
}

func (r *rolledBack) NoteError(error) {}

func (r *rolledBack) Abort(error) { _ = r.tx.Rollback() }

func (r *rolledBack) Verify() error {
	r.Abort(r.cause)
	return fmt.Errorf("applock: the transaction cannot commit: %w", r.cause)
}

// NoteError has Verify ask whether the transaction has survived a failed statement.
func (t *Transaction) NoteError(err error) { t.setLastErr(func() error { return err }) }

func (t *Transaction) setLastErr(lastErr func() error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastErr = lastErr
}

// Verify returns why t cannot go on, if it cannot.
func (t *Transaction) Verify() error {
	t.mu.Lock()
	lastErr := t.lastErr
	t.lastErr = nil
	t.mu.Unlock()
	if prober, ok := t.Pool.Engine.(engine.RollbackProber); ok && lastErr != nil {
		if err := lastErr(); err != nil {
			ctx, cancel := acquire.CleanupContext(t.ctx)
			defer cancel()
			if !prober.InTransaction(ctx, engine.Conn{Pool: t.tx, Config: t.config, Busy: &t.busy}, prober.Classify(err)) {
				t.Abort(lock.Wrap(gormx.ErrEndedByServer, err))
			}
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.rollbackCause
}
