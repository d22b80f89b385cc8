package connector

import (
	"context"
	"database/sql/driver"
	"errors"
)

// postgresTx is a transaction that pgx did not begin.
type postgresTx struct {
	*conn
	ctx context.Context
}

// Commit implements driver.Tx.
func (t postgresTx) Commit() error {
	// In a failed transaction COMMIT alone would roll back, and report success.
	err := t.end(t.ctx, "SELECT; COMMIT")
	if err == nil {
		return nil
	}
	var raised interface{ SQLState() string }
	if t.Rollback() != nil || !errors.As(err, &raised) || raised.SQLState() != "25P02" {
		return err
	}
	// Callers test for the driver's own error, which only a failed transaction of its own gives.
	own, beginErr := t.contextConn.BeginTx(t.ctx, driver.TxOptions{})
	if beginErr != nil {
		return err
	} else if t.end(t.ctx, "SELECT 1 / 0") == nil {
		return errors.Join(err, own.Rollback())
	}
	return own.Commit()
}

// Rollback implements driver.Tx. Like the driver, it closes a connection that it cannot roll back.
func (t postgresTx) Rollback() error {
	err := t.end(t.ctx, "ROLLBACK")
	if err != nil {
		t.discard()
	}
	return err
}
