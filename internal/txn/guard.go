package txn

import (
	"context"
	"database/sql"
	"errors"
	"regexp"
	"sync"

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
	rollsBackUnseen, watches := engine.Is[engine.RollbackProber](e), engine.Is[engine.LateReleaser](e)
	return func(db *gorm.DB) {
		if db.Error != nil || db.DryRun {
			next(db)
			return
		}
		switch guard := gormx.GuardOf(db.Statement.ConnPool).(type) {
		case *Transaction:
			if rollsBackUnseen && db.AddError(guard.Verify()) != nil {
				gormx.FailRow(db)
				return
			}
			defer gormx.Serialize(db.Statement, guard)()
			if next(db); db.Error == nil {
				guard.afterCommit.noteSQL(db.Statement.SQL.String())
			}
			if lastErr := outcomeOf(db); lastErr != nil {
				guard.setLastErr(lastErr)
			}
		case *watchedTx:
			next(db)
			_ = guard.failures.Next(suspicious(outcomeOf(db)))
		default:
			if next(db); !watches {
				return
			} else if outcome := outcomeOf(db); outcome != nil {
				if seen := gormx.ConnectorTx(db.Config, db.Statement.ConnPool); seen != nil {
					_ = seen.Failures.Next(suspicious(outcome))
				}
			}
		}
	}
}

// outcomeOf returns a function that gives the error of db's statement, or nil if there will be none.
func outcomeOf(db *gorm.DB) func() error {
	if err := db.Error; err != nil && !errors.Is(err, gorm.ErrRecordNotFound) {
		return func() error { return err }
	} else if rows, ok := db.Statement.Dest.(*sql.Rows); ok && rows != nil {
		return rows.Err
	} else if _, ok := db.Statement.Dest.(*sql.Row); ok && takesRowLocks.MatchString(db.Statement.SQL.String()) {
		return func() error { return errRowUnseen } // a Row keeps the error of its Scan to itself
	}
	return nil
}

// shared is a transaction's engine.Shared.
type shared struct {
	*sync.Mutex
	t *Transaction
}

func (s shared) NoteError(err error) { s.t.NoteError(err) }

// NoteError has the next statement, or Verify, ask whether the transaction has survived a failure.
func (t *Transaction) NoteError(err error) { t.setLastErr(func() error { return err }) }

func (t *Transaction) setLastErr(lastErr func() error) {
	if engine.Is[engine.RollbackProber](t.Pool.Engine) {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.lastErr = lastErr
	}
}

// Send implements gormx.Guard.
func (t *Transaction) Send(statement func() error) error {
	t.busy.Lock()
	defer t.busy.Unlock()
	if err := t.probe(); err != nil {
		return err
	}
	err := statement()
	if err != nil {
		t.NoteError(err)
	}
	return err
}

// Verify returns why t cannot go on, if it cannot.
func (t *Transaction) Verify() error {
	t.busy.Lock()
	defer t.busy.Unlock()
	_ = t.probe() // which sets the cause
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.rollbackCause
}

// probe rolls t back if the server has done so at the last failure. The caller holds busy.
func (t *Transaction) probe() error {
	failure := t.takeLastErr()
	if failure == nil {
		return nil
	}
	err := endedBy(t.ctx, t.Pool.Engine.(engine.RollbackProber), engine.Conn{Pool: t.tx, Config: t.config}, failure)
	if err != nil {
		t.Abort(err)
	}
	return err
}

// takeLastErr returns the error of the last statement, once.
func (t *Transaction) takeLastErr() error {
	t.mu.Lock()
	lastErr := t.lastErr
	t.lastErr = nil
	t.mu.Unlock()
	if lastErr == nil {
		return nil
	}
	return lastErr()
}

// endedBy returns an error if c's transaction has not survived failure.
func endedBy(ctx context.Context, prober engine.RollbackProber, c engine.Conn, failure error) error {
	ctx, cancel := acquire.CleanupContext(ctx)
	defer cancel()
	if prober.InTransaction(ctx, c, prober.Classify(failure)) {
		return nil
	}
	return lock.Wrap(gormx.ErrEndedByServer, failure)
}
