package connector

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"sync"
)

// Tx is an open transaction of a wrapped connection.
type Tx struct {
	Failures Failures

	inner driver.Tx
	conn  *conn

	mu    sync.Mutex
	onEnd []func(End) error
	ended bool
}

// BeginTx implements driver.ConnBeginTx.
func (c *conn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	inner, err := c.begin(ctx, opts)
	if err != nil {
		return nil, err
	}
	c.tx = &Tx{inner: inner, conn: c}
	return c.tx, nil
}

type txKey struct{}

var errAnswered = errors.New("applock: not a statement")

// Preparer is a *sql.Tx, or a wrapper of one.
type Preparer interface {
	PrepareContext(context.Context, string) (*sql.Stmt, error)
}

// TxOf returns the Tx behind a transaction of db, or nil. It sends nothing: the question reaches
// the connection as a context's value.
func TxOf(db *sql.DB, tx Preparer) (found *Tx) {
	if !Serves(db) {
		return nil
	}
	if stmt, err := tx.PrepareContext(context.WithValue(context.Background(), txKey{}, &found), "SELECT 1"); err == nil {
		_ = stmt.Close() // wrap has left this connection alone
	}
	return found
}

// OnEnd has end called in place of the commit or rollback, unless that has begun. database/sql
// still holds the connection during that call, and loses it if the call panics. If there are
// several, each one's [End.Send] calls the next.
func (t *Tx) OnEnd(end func(End) error) (ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.onEnd = append(t.onEnd, end)
	return !t.ended
}

// Commit implements driver.Tx.
func (t *Tx) Commit() error { return t.end(true) }

// Rollback implements driver.Tx.
func (t *Tx) Rollback() error { return t.end(false) }

func (t *Tx) end(commit bool) error {
	t.mu.Lock()
	e := End{Commit: commit, tx: t, next: t.onEnd}
	t.ended, t.conn.tx = true, nil
	t.mu.Unlock()
	return e.Send()
}

// End is a commit or rollback that has not been sent yet.
type End struct {
	Commit bool
	tx     *Tx
	next   []func(End) error
}

// Send sends it.
func (e End) Send() error {
	if len(e.next) > 0 {
		return e.next[0](End{e.Commit, e.tx, e.next[1:]})
	} else if e.Commit {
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
