package txn

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
)

// nestedTx is what Begin gives under a context that has a transaction: a savepoint in that one.
type nestedTx struct {
	gorm.Tx
	t     *Transaction
	a     *acquire.Attempt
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
	return &nestedTx{Tx: tx.(gorm.Tx), t: c.t, a: c.a, depth: depth}, nil
}

// Wrapped implements gormx.Wrapper.
func (n *nestedTx) Wrapped() gorm.ConnPool { return n.Tx }

// GetDBConn implements gorm.GetDBConnector.
func (n *nestedTx) GetDBConn() (*sql.DB, error) { return n.a.DB, nil }

// Commit implements gorm.TxCommitter.
func (n *nestedTx) Commit() error {
	ended := n.ended.Swap(true)
	if ended {
		return sql.ErrTxDone
	}
	err := n.t.releaseSavepoint(n.a, n.depth)
	if err != nil {
		n.t.rollBackTo(n.a, n.depth, err)
	}
	return err
}

// Rollback implements gorm.TxCommitter.
func (n *nestedTx) Rollback() error {
	ended := n.ended.Swap(true)
	if ended {
		return sql.ErrTxDone
	}
	n.t.rollBackTo(n.a, n.depth, errNestedFailed)
	return n.t.Verify()
}

var errNestedFailed = errors.New("a nested transaction failed")
