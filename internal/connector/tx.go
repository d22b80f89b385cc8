package connector

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
)

// Listener hears of one transaction of a wrapped connection.
type Listener interface {
	// NoteError gets the failure of a statement that returns no rows.
	NoteError(error)
	// End is called in place of the commit or rollback. database/sql still holds the connection
	// during that call, and loses it if the call panics.
	End(End) error
}

// tx is an open transaction of a wrapped connection.
type tx struct {
	listener Listener
	inner    driver.Tx
	conn     *conn
}

// BeginTx implements driver.ConnBeginTx.
func (c *conn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	inner, err := c.begin(ctx, opts)
	if err != nil {
		return nil, err
	}
	c.tx = &tx{c.listen(sql.IsolationLevel(opts.Isolation)), inner, c}
	return c.tx, nil
}

type listenerKey struct{}

var errAnswered = errors.New("applock: not a statement")

// Preparer is a *sql.Tx, or a wrapper of one.
type Preparer interface {
	PrepareContext(context.Context, string) (*sql.Stmt, error)
}

// ListenerOf returns the listener of a transaction of db, or nil. database/sql has no way from a
// *sql.Tx to its driver, so the question goes as the context of a Prepare. Nothing is sent.
func ListenerOf(db *sql.DB, tx Preparer) (found Listener) {
	if !Serves(db) {
		return nil
	}
	stmt, err := tx.PrepareContext(context.WithValue(context.Background(), listenerKey{}, &found), "SELECT 1")
	if err == nil {
		_ = stmt.Close() // wrap has left this connection alone
	}
	return found
}

// Commit implements driver.Tx.
func (t *tx) Commit() error { return t.end(true) }

// Rollback implements driver.Tx.
func (t *tx) Rollback() error { return t.end(false) }

func (t *tx) end(commit bool) error {
	t.conn.tx = nil
	return t.listener.End(End{commit, t})
}

// End is a commit or rollback that has not been sent yet.
type End struct {
	Commit bool
	tx     *tx
}

// Send sends it.
func (e End) Send() error {
	if e.Commit {
		return e.tx.inner.Commit()
	}
	return e.tx.inner.Rollback()
}

// Borrow calls use with a pool whose one connection is the transaction's, as the *sql.Tx already
// refuses statements.
func (e End) Borrow(use func(*sql.DB)) {
	db := sql.OpenDB(borrowed{e.tx.conn})
	defer func() { _ = db.Close() }()
	use(db)
}

// Discard closes the connection now, and keeps the pool from using it again.
func (e End) Discard() { e.tx.conn.discard() }

func (c *conn) discard() {
	c.discarded = true
	_ = c.close()
}

// borrowed is a connector that gives one connection, and never closes it.
type borrowed struct{ conn *conn }

func (b borrowed) Driver() driver.Driver { return nil }

func (b borrowed) Connect(context.Context) (driver.Conn, error) {
	inner := b.conn.contextConn
	if statements, ok := inner.(directConn); ok {
		return struct {
			unclosed
			directConn
		}{unclosed{inner}, statements}, nil
	}
	return unclosed{inner}, nil
}

type unclosed struct{ contextConn }

func (unclosed) Close() error { return nil }
