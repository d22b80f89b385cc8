package connector

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"reflect"
	"strings"
)

type deferKey struct{}

// DeferBegin returns a context for BeginTx that offers to hold BEGIN back, and send it with the
// first statement if that has no parameters. A connection that agrees sets deferred.
func DeferBegin(ctx context.Context, deferred *bool) context.Context {
	return context.WithValue(ctx, deferKey{}, deferred)
}

var begins = map[sql.IsolationLevel]string{
	sql.LevelDefault:         "BEGIN; ",
	sql.LevelReadUncommitted: "BEGIN ISOLATION LEVEL READ UNCOMMITTED; ",
	sql.LevelReadCommitted:   "BEGIN ISOLATION LEVEL READ COMMITTED; ",
	sql.LevelRepeatableRead:  "BEGIN ISOLATION LEVEL REPEATABLE READ; ",
	sql.LevelSerializable:    "BEGIN ISOLATION LEVEL SERIALIZABLE; ",
}

// begin starts the driver's transaction, or one that stands in for it.
func (c *conn) begin(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	deferred, offered := ctx.Value(deferKey{}).(*bool)
	statement, known := begins[sql.IsolationLevel(opts.Isolation)]
	if !offered || !known || opts.ReadOnly || !isPgx(c.contextConn) {
		return c.contextConn.BeginTx(ctx, opts)
	}
	c.unsent, *deferred = statement, true
	return deferredTx{c, ctx}, nil
}

// isPgx picks the one driver whose BeginTx is known to do nothing but send BEGIN. A wrapper's may
// set a tenant or start a span.
func isPgx(c driver.Conn) bool {
	t := reflect.TypeOf(c)
	return t.Kind() == reflect.Pointer && strings.HasPrefix(t.Elem().PkgPath(), "github.com/jackc/pgx/")
}

// sendBegin sends a BEGIN that was held back, by itself.
func (c *conn) sendBegin(ctx context.Context) error {
	if c.unsent == "" {
		return nil
	}
	return c.exec(ctx, "")
}

func (c *conn) exec(ctx context.Context, query string) error {
	_, err := direct{c}.ExecContext(ctx, query, nil)
	return err
}

// deferredTx is a PostgreSQL transaction that the driver did not begin.
type deferredTx struct {
	*conn
	ctx context.Context
}

// Commit implements driver.Tx.
func (t deferredTx) Commit() error {
	// In a failed transaction COMMIT alone would roll back, and report success.
	err := t.exec(t.ctx, "SELECT; COMMIT")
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
	} else if t.exec(t.ctx, "SELECT 1 / 0") == nil {
		return errors.Join(err, own.Rollback())
	}
	return own.Commit()
}

// Rollback implements driver.Tx. Like the driver, it closes a connection that it cannot roll back.
func (t deferredTx) Rollback() error {
	err := t.exec(t.ctx, "ROLLBACK")
	if err != nil {
		t.discard()
	}
	return err
}
