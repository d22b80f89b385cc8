package connector

import (
	"context"
	"database/sql/driver"
	"errors"
	"reflect"
	"sync"
)

// database/sql never calls one connection from two goroutines at once.

type contextConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ConnPrepareContext
}

type directConn interface {
	driver.ExecerContext
	driver.QueryerContext
}

// conn has the methods whose absence in the driver it can imitate exactly.
type conn struct {
	contextConn
	listen Listen
	tx     *tx
	unsent unsent
	// close may be called early, by [End.Discard].
	close     func() error
	discarded bool
}

// direct adds statements that need no Prepare.
type direct struct{ *conn }

// wrap returns a connection that database/sql treats as it would inner. One whose set of
// interfaces it cannot match stays as it is.
func wrap(inner driver.Conn, listen Listen) driver.Conn {
	withContext, ok := inner.(contextConn)
	_, isDirect := inner.(directConn)
	_, execs := inner.(driver.ExecerContext)
	_, queries := inner.(driver.QueryerContext)
	_, resets := inner.(driver.SessionResetter)
	validator, validates := inner.(driver.Validator)
	if !ok || execs != queries || validates && !resets {
		return inner
	}
	c := &conn{contextConn: withContext, listen: listen, close: sync.OnceValue(inner.Close)}
	switch {
	case isDirect && validates:
		return struct {
			direct
			driver.Validator
		}{direct{c}, validator}
	case isDirect:
		return direct{c}
	case validates:
		return struct {
			*conn
			driver.Validator
		}{c, validator}
	default:
		return c
	}
}

// Unwrap returns the connection inside c, this package's wrapper or another's, or c if it is no wrapper.
func Unwrap(c any) any {
	switch wrapper := c.(type) {
	case interface{ own() driver.Conn }:
		return Unwrap(wrapper.own())
	case interface{ Raw() driver.Conn }: // XSAM/otelsql
		return Unwrap(wrapper.Raw())
	case interface{ Unwrap() driver.Conn }:
		return Unwrap(wrapper.Unwrap())
	}
	if v := reflect.Indirect(reflect.ValueOf(c)); v.Kind() == reflect.Struct {
		for i := range v.NumField() {
			if field := v.Type().Field(i); field.Anonymous && field.IsExported() && field.Type == reflect.TypeFor[driver.Conn]() && !v.Field(i).IsNil() {
				return Unwrap(v.Field(i).Interface())
			}
		}
	}
	return c
}

func (c *conn) own() driver.Conn { return c.contextConn }

// Close implements driver.Conn.
func (c *conn) Close() error { return c.close() }

// Ping implements driver.Pinger.
func (c *conn) Ping(ctx context.Context) error {
	if pinger, ok := c.contextConn.(driver.Pinger); ok {
		return pinger.Ping(ctx)
	}
	return nil
}

// ResetSession implements driver.SessionResetter.
func (c *conn) ResetSession(ctx context.Context) error {
	if c.discarded {
		return driver.ErrBadConn
	} else if resetter, ok := c.contextConn.(driver.SessionResetter); ok {
		return resetter.ResetSession(ctx)
	}
	return nil
}

// CheckNamedValue implements driver.NamedValueChecker.
func (c *conn) CheckNamedValue(value *driver.NamedValue) error {
	if checker, ok := c.contextConn.(driver.NamedValueChecker); ok {
		return checker.CheckNamedValue(value)
	}
	return driver.ErrSkip
}

// PrepareContext implements driver.ConnPrepareContext. It also answers [ListenerOf].
func (c *conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	if found, asked := ctx.Value(listenerKey{}).(*Listener); asked {
		if c.tx != nil {
			*found = c.tx.listener
		}
		return nil, errAnswered
	} else if err := c.sendBegin(ctx); err != nil {
		return nil, err
	}
	prepared, err := c.contextConn.PrepareContext(ctx, query)
	return c.wrapStmt(prepared), err
}

// ExecContext implements driver.ExecerContext.
func (c direct) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	query, err := c.carry(ctx, query, args, false)
	if err != nil {
		return nil, err
	}
	result, err := c.contextConn.(directConn).ExecContext(ctx, query, args)
	c.noteError(err)
	return result, err
}

func (c *conn) noteError(err error) {
	if err != nil && c.tx != nil && !errors.Is(err, driver.ErrSkip) {
		c.tx.listener.NoteError(err)
	}
}

// QueryContext implements driver.QueryerContext.
func (c direct) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	before := c.unsent
	query, err := c.carry(ctx, query, args, true)
	if err != nil {
		return nil, err
	}
	rows, err := c.contextConn.(directConn).QueryContext(ctx, query, args)
	if err != nil && before.withQuery { // BEGIN may not have run, and the next statement must not commit by itself
		c.unsent = before
	}
	return rows, err
}
