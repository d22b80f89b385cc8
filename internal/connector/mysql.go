package connector

import (
	"context"
	"database/sql/driver"
	"errors"
	"io"
)

// mysqlBegin may be sent twice, as a message that fails does not say how far it got. The level cannot
// be set in an open transaction, which START TRANSACTION would commit anyway.
func mysqlBegin(level string) string {
	if level == "" {
		return "START TRANSACTION"
	}
	return "COMMIT AND NO CHAIN NO RELEASE; SET TRANSACTION" + level + "; START TRANSACTION"
}

// mysqlTx is a transaction that the MySQL driver did not begin.
type mysqlTx struct {
	*conn
	ctx   context.Context
	offer *Offer
}

// Commit implements driver.Tx.
func (t mysqlTx) Commit() error { return t.endAndRelease("COMMIT") }

// Rollback implements driver.Tx.
func (t mysqlTx) Rollback() error { return t.endAndRelease("ROLLBACK") }

func (t mysqlTx) endAndRelease(statement string) error {
	release := t.offer.Release()
	if release == "" {
		return t.end(t.ctx, statement)
	}
	t.unsent = unsent{}
	rows, err := direct{t.conn}.QueryContext(t.ctx, t.offer.Join(statement, release), nil)
	if err != nil {
		return err
	}
	// The server has reached the query, so the transaction has ended well, whatever follows.
	next := rows.Next(make([]driver.Value, len(rows.Columns())))
	switch err := rows.Close(); {
	case err != nil || next != nil && !errors.Is(next, io.EOF):
		t.discard()
	case next == nil:
		t.offer.Released()
	}
	return nil
}
