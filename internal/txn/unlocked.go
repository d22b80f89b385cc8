package txn

import (
	"context"
	"database/sql"
	"errors"
	"sync"

	"github.com/gorm-applock/applock/internal/engine"
)

// A watched transaction is its own guard until it takes a lock. Its statements go on as in plain
// GORM after a rollback by the server, but it then gets no lock, and no write of once or outbox.

// failures are what such a transaction knows of its statements.
type failures struct {
	mu sync.Mutex
	// last gives the error of the last statement, whose rows may still be open.
	last func() error
	// suspect is an error that may have ended the transaction.
	suspect error
}

// noteOutcome takes the result of outcomeOf.
func (w *watchedTx) noteOutcome(outcome func() error) (suspect error) {
	f := &w.failures
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.last != nil && f.suspect == nil {
		if err := f.last(); err != nil && (w.prober.Classify(err) != engine.Other || errors.Is(err, errRowUnseen)) {
			f.suspect = err
		}
	}
	f.last = outcome
	return f.suspect
}

// ExecContext also notes the failure of a statement that passes no callback.
func (w *watchedTx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	result, err := w.Tx.ExecContext(ctx, query, args...)
	if err != nil {
		w.noteOutcome(func() error { return err })
	}
	return result, err
}

// Send implements gormx.Guard.
func (w *watchedTx) Send(statement func() error) error { return statement() }

// Abort implements gormx.Guard.
func (w *watchedTx) Abort(error) { _ = w.Rollback() }

// Verify implements gormx.Guard.
func (w *watchedTx) Verify() error {
	suspect := w.noteOutcome(nil)
	if suspect == nil {
		return nil
	}
	err := endedBy(context.Background(), w.prober, engine.Conn{Pool: w.Tx, Config: w.config}, suspect)
	if err != nil {
		w.Abort(err)
	}
	return err
}
