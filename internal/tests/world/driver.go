package world

import (
	"context"
	"database/sql/driver"
)

// FullConn is what a wrapper around a driver's connection must pass on.
type FullConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ExecerContext
	driver.QueryerContext
}

// EarlySnapshot wraps MySQL's driver so that a transaction has its snapshot at BEGIN, as on TiDB.
func EarlySnapshot(c driver.Connector) driver.Connector { return earlySnapshot{c} }

type earlySnapshot struct{ driver.Connector }

type earlyConn struct{ FullConn }

func (c earlySnapshot) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return earlyConn{conn.(FullConn)}, nil
}

func (c earlyConn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	tx, err := c.FullConn.BeginTx(ctx, opts)
	if err == nil {
		_, err = c.ExecContext(ctx, "START TRANSACTION WITH CONSISTENT SNAPSHOT", nil)
	}
	return tx, err
}
