package txn

import (
	"context"
	"database/sql"
	"errors"

	"github.com/gorm-applock/applock/internal/engine"
)

// A watched transaction is its own guard until it takes a lock. Its statements go on as in plain
// GORM after a rollback by the server, but it then gets no lock, and no write of once or outbox.

// suspicious keeps, of the result of outcomeOf, only an error that may have ended the transaction.
func suspicious(outcome func() error) func() error {
	if outcome == nil {
		return nil
	}
	return func() error {
		if err := outcome(); err != nil && (engine.MayRollBack(err) || errors.Is(err, errRowUnseen)) {
			return err
		}
		return nil
	}
}

// ExecContext also notes the failure of a statement that passes no callback.
func (w *watchedTx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	result, err := w.Tx.ExecContext(ctx, query, args...)
	if err != nil && engine.MayRollBack(err) {
		w.failures.Suspect(err)
	}
	return result, err
}

// Send implements gormx.Guard.
func (w *watchedTx) Send(statement func() error) error { return statement() }

// Abort implements gormx.Guard.
func (w *watchedTx) Abort(error) { _ = w.Rollback() }

// Verify implements gormx.Guard.
func (w *watchedTx) Verify() error {
	suspect := w.failures.Next(nil)
	if suspect == nil {
		return nil
	}
	err := endedBy(context.Background(), w.prober, engine.Conn{Pool: w.Tx, Config: w.config}, suspect)
	if err != nil {
		w.Abort(err)
	}
	return err
}
