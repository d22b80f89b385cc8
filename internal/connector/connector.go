// Package connector wraps the connections of a database/sql driver. That shows the end of every
// transaction, for which database/sql has no hook, and lets BEGIN travel with the first statement.
package connector

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"io"
	"reflect"
	"sync/atomic"
)

type connector struct {
	driver.Connector
	listen Listen
}

// Listen makes the listener of a transaction that has just begun.
type Listen func(sql.IsolationLevel) Listener

var inUse atomic.Bool

// InUse reports whether this process has wrapped any connector. Without one there is nothing to look for.
func InUse() bool { return inUse.Load() }

// New wraps inner.
func New(inner driver.Connector, listen Listen) driver.Connector {
	if _, wrapped := inner.(*connector); wrapped || inner == nil {
		return inner
	}
	inUse.Store(true)
	return &connector{inner, listen}
}

// Connect implements driver.Connector.
func (c *connector) Connect(ctx context.Context) (driver.Conn, error) {
	inner, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return wrap(inner, c.listen), nil
}

// Close implements io.Closer, for sql.DB.Close.
func (c *connector) Close() error {
	if closer, ok := c.Connector.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

// sql.DB shows only its connector's Driver, which must stay the driver's own.
var connectorField, _ = reflect.TypeFor[sql.DB]().FieldByName("connector")

// Serves reports whether db, which may be nil, was opened straight on the result of New.
func Serves(db *sql.DB) bool {
	if db == nil || connectorField.Index == nil {
		return false
	}
	given := reflect.ValueOf(db).Elem().FieldByIndex(connectorField.Index).Elem()
	return given.IsValid() && given.Type() == reflect.TypeFor[*connector]()
}
