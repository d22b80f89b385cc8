package connector_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/connector"
)

// calls are the methods of a fake driver that were called, in order.
type calls []string

func (c *calls) add(name string) error {
	*c = append(*c, name)
	return nil
}

// fake is a connector that gives one connection.
type fake struct {
	*calls
	conn driver.Conn
}

func (f fake) Connect(context.Context) (driver.Conn, error) { return f.conn, nil }
func (fake) Driver() driver.Driver                          { return nil }
func (f fake) Close() error                                 { return f.add("connector.Close") }

// basic is a connection with nothing optional but the methods that take a context.
type basic struct {
	driver.Conn
	*calls
	stmt driver.Stmt
}

func (b basic) BeginTx(context.Context, driver.TxOptions) (driver.Tx, error) {
	return b, b.add("BeginTx")
}
func (b basic) PrepareContext(context.Context, string) (driver.Stmt, error) {
	return b.stmt, b.add("Prepare")
}
func (b basic) Commit() error   { return b.add("Commit") }
func (b basic) Rollback() error { return b.add("Rollback") }
func (b basic) Close() error    { return b.add("Close") }

// pooled has what go-mssqldb's connection has.
type pooled struct{ basic }

func (p pooled) Ping(context.Context) error               { return p.add("Ping") }
func (p pooled) ResetSession(context.Context) error       { return p.add("ResetSession") }
func (p pooled) IsValid() bool                            { return p.add("IsValid") == nil }
func (p pooled) CheckNamedValue(*driver.NamedValue) error { return p.add("CheckNamedValue") }

// direct adds statements that need no Prepare.
type direct struct{ log *calls }

func (d direct) ExecContext(context.Context, string, []driver.NamedValue) (driver.Result, error) {
	return driver.ResultNoRows, d.log.add("Exec")
}

func (d direct) QueryContext(context.Context, string, []driver.NamedValue) (driver.Rows, error) {
	return nil, errors.Join(d.log.add("Query"), errors.ErrUnsupported)
}

type stmt struct {
	driver.Stmt
	*calls
}

func (stmt) NumInput() int  { return 1 }
func (s stmt) Close() error { return s.add("stmt.Close") }

func (s stmt) ExecContext(context.Context, []driver.NamedValue) (driver.Result, error) {
	return driver.ResultNoRows, s.add("stmt.Exec")
}

func (s stmt) QueryContext(context.Context, []driver.NamedValue) (driver.Rows, error) {
	return nil, errors.Join(s.add("stmt.Query"), errors.ErrUnsupported)
}

// convertingStmt converts its arguments itself.
type convertingStmt struct{ stmt }

func (s convertingStmt) CheckNamedValue(*driver.NamedValue) error {
	_ = s.add("stmt.CheckNamedValue")
	return driver.ErrSkip
}

func (s convertingStmt) ColumnConverter(int) driver.ValueConverter {
	_ = s.add("stmt.ColumnConverter")
	return driver.DefaultParameterConverter
}

// listener ends a transaction with a function.
type listener func(connector.End) error

func (listener) NoteError(error)               {}
func (l listener) End(end connector.End) error { return l(end) }

func listening(c driver.Connector, end listener) driver.Connector {
	return connector.New(c, func(sql.IsolationLevel) connector.Listener { return end })
}

func wrapped(c driver.Connector) driver.Connector { return listening(c, connector.End.Send) }

func TestDatabaseSQLStillLetsUsFindTheConnectorAndTheTransaction(t *testing.T) {
	var log calls
	inner := fake{&log, basic{calls: &log}}
	db := sql.OpenDB(wrapped(inner))
	require.True(t, connector.Serves(db), "sql.DB no longer keeps its connector in the field that Serves reads")
	assert.False(t, connector.Serves(sql.OpenDB(inner)))
	tx, err := db.Begin()
	require.NoError(t, err)
	assert.NotNil(t, connector.ListenerOf(db, tx), "sql.Tx no longer passes Prepare's context to the driver")
	assert.Equal(t, calls{"BeginTx"}, log, "the question reached the driver")
}

func TestDriverGetsTheSameCalls(t *testing.T) {
	var log calls
	use := func(c driver.Connector) calls {
		log = nil
		db := sql.OpenDB(c)
		require.NoError(t, db.Ping())
		_, err := db.Exec("", 1)
		require.NoError(t, err)
		require.ErrorIs(t, db.QueryRow("", 1).Err(), errors.ErrUnsupported)
		for _, end := range []func(*sql.Tx) error{(*sql.Tx).Commit, (*sql.Tx).Rollback} {
			tx, err := db.Begin()
			require.NoError(t, err)
			require.NoError(t, end(tx))
		}
		require.NoError(t, db.Close())
		return log
	}
	for _, s := range []driver.Stmt{stmt{calls: &log}, convertingStmt{stmt{calls: &log}}} {
		b := basic{calls: &log, stmt: s}
		for _, conn := range []driver.Conn{b, pooled{b}, struct {
			basic
			direct
		}{b, direct{&log}}, struct {
			pooled
			direct
		}{pooled{b}, direct{&log}}} {
			inner := fake{&log, conn}
			assert.Equal(t, use(inner), use(wrapped(inner)), "%T with %T", conn, s)

			outer, err := wrapped(inner).Connect(t.Context())
			require.NoError(t, err)
			assert.NotEqual(t, conn, outer, "not wrapped")
			assert.Equal(t, conn, connector.Unwrap(outer))
		}
	}
}

func TestDiscardedConnectionIsClosedOnceAndNotReused(t *testing.T) {
	var log calls
	db := sql.OpenDB(listening(fake{&log, basic{calls: &log}}, func(end connector.End) error {
		defer end.Discard()
		return end.Send()
	}))
	tx, err := db.Begin()
	require.NoError(t, err)
	require.NoError(t, tx.Commit())
	require.NoError(t, db.Ping())
	assert.Equal(t, calls{"BeginTx", "Commit", "Close"}, log)

	require.NoError(t, db.Close())
	assert.Equal(t, calls{"Close", "connector.Close"}, log[3:], "Ping opened no second connection")
}
