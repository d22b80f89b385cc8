package txn

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// nestedTx is what Begin gives under a context that has a transaction: a savepoint in that one.
type nestedTx struct {
	tx    gorm.Tx
	in    *txContext
	depth int
	ended atomic.Bool
}

func (c *txContext) nest(ctx context.Context) (gorm.ConnPool, error) {
	if err := cmp.Or(ctx.Err(), c.check()); err != nil {
		return nil, err
	}
	depth, err := c.t.setSavepoint(c.a)
	if err != nil {
		return nil, err
	}
	tx, _ := gormx.Unwrap(c.pool)
	c.nested.Add(1)
	return &nestedTx{tx: tx.(gorm.Tx), in: c, depth: depth}, nil
}

// Wrapped implements gormx.Wrapper.
func (n *nestedTx) Wrapped() gorm.ConnPool { return n.tx }

// GetDBConn implements gorm.GetDBConnector.
func (n *nestedTx) GetDBConn() (*sql.DB, error) { return n.in.a.DB, nil }

// Commit implements gorm.TxCommitter.
func (n *nestedTx) Commit() error {
	ended := n.ended.Swap(true)
	if ended {
		return sql.ErrTxDone
	}
	n.in.nested.Add(-1)
	err := n.in.t.releaseSavepoint(n.in.a, n.depth)
	if err != nil {
		n.in.t.rollBackTo(n.in.a, n.depth, err)
	}
	return err
}

// Rollback implements gorm.TxCommitter.
func (n *nestedTx) Rollback() error {
	ended := n.ended.Swap(true)
	if ended {
		return sql.ErrTxDone
	}
	n.in.nested.Add(-1)
	n.in.t.rollBackTo(n.in.a, n.depth, errNestedFailed)
	return n.in.t.Verify()
}

var (
	errNestedFailed = errors.New("a nested transaction failed")
	errNestedOpen   = fmt.Errorf("%w: a transaction that was begun under the context has neither committed nor rolled back", lock.ErrInvalid)
)

// checkNested keeps the work of a nested transaction from being committed for it.
func checkNested(ctx context.Context, t *Transaction) error {
	if c := inContext(ctx); c != nil && c.t == t && c.nested.Load() > 0 {
		return errNestedOpen
	}
	return nil
}

// context makes a statement after the end fail, where it would join the outer transaction.
func (n *nestedTx) context(ctx context.Context) context.Context {
	if n.ended.Load() {
		return gormx.FailedContext(sql.ErrTxDone)
	}
	return ctx
}

// StmtContext implements gorm.Tx.
func (n *nestedTx) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	return n.tx.StmtContext(n.context(ctx), stmt)
}

// PrepareContext implements gorm.Tx.
func (n *nestedTx) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	return n.tx.PrepareContext(n.context(ctx), query)
}

// ExecContext implements gorm.Tx.
func (n *nestedTx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	return n.tx.ExecContext(n.context(ctx), query, args...)
}

// QueryContext implements gorm.Tx.
func (n *nestedTx) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	return n.tx.QueryContext(n.context(ctx), query, args...)
}

// QueryRowContext implements gorm.Tx.
func (n *nestedTx) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	return n.tx.QueryRowContext(n.context(ctx), query, args...)
}
