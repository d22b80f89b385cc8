package txstate

import (
	"context"
	"database/sql"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
)

// Tx is the plugin's one wrapper around a transaction. Its statements take turns, are not sent after
// a rollback by the server, and are noted in the record.
type Tx struct {
	inner  gorm.Tx
	record *Record
	// Used is set by any call, and Queried by a query.
	Used, Queried atomic.Bool
}

// wrap puts the wrapper around stmt's transaction, whose record is r. It returns nil if that
// already is the wrapper.
func (r *Record) wrap(stmt *gorm.Statement) *Tx {
	if isWrapper(stmt.ConnPool) {
		return nil
	} else if stmt.ConnPool != r.tx {
		return r.Track(stmt)
	}
	stmt.ConnPool = &r.own
	return &r.own
}

func isWrapper(pool gorm.ConnPool) bool {
	switch pool.(type) {
	case *Tx, *watchedTx:
		return true
	default:
		return false
	}
}

// Track is wrap with a new wrapper, whose Used and Queried are about stmt alone.
func (r *Record) Track(stmt *gorm.Statement) *Tx {
	t := &Tx{inner: stmt.ConnPool.(gorm.Tx), record: r}
	stmt.ConnPool = t
	return t
}

// Remove takes t off stmt, unless something else has taken its place.
func (t *Tx) Remove(stmt *gorm.Statement) (removed bool) {
	if t == nil || stmt.ConnPool != t {
		return false
	}
	stmt.ConnPool = t.inner
	return true
}

// use returns what t wraps. A watched transaction would take the turn a second time.
func (t *Tx) use() gorm.Tx {
	t.Used.Store(true)
	if watched, ok := t.inner.(*watchedTx); ok {
		return watched.inner
	}
	return t.inner
}

// Wrapped implements gormx.Wrapper.
func (t *Tx) Wrapped() gorm.ConnPool { return t.use() }

// GetDBConn implements gorm.GetDBConnector.
func (t *Tx) GetDBConn() (*sql.DB, error) {
	return (&gorm.DB{Config: &gorm.Config{}, Statement: &gorm.Statement{ConnPool: t.inner}}).DB()
}

// Commit implements gorm.Tx.
func (t *Tx) Commit() error {
	t.Used.Store(true)
	return t.inner.Commit()
}

// Rollback implements gorm.Tx.
func (t *Tx) Rollback() error {
	t.Used.Store(true)
	return t.inner.Rollback()
}

// StmtContext implements gorm.Tx.
func (t *Tx) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	return t.use().StmtContext(ctx, stmt)
}

// PrepareContext implements gorm.Tx.
func (t *Tx) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	return t.use().PrepareContext(ctx, query)
}

// ExecContext implements gorm.Tx.
func (t *Tx) ExecContext(ctx context.Context, query string, args ...any) (result sql.Result, err error) {
	r := t.record
	if err := r.checkDDL(query); err != nil {
		return nil, err
	}
	err = r.send(func() error {
		query, err := r.prepareRead(query)
		if err != nil {
			return err
		}
		if result, err = t.use().ExecContext(ctx, query, args...); err != nil {
			return err
		}
		return r.NoteSavepoint(query)
	})
	return result, err
}

// QueryContext implements gorm.Tx.
func (t *Tx) QueryContext(ctx context.Context, query string, args ...any) (rows *sql.Rows, err error) {
	err = t.query(ctx, query, func(ctx context.Context, query string) (err error) {
		rows, err = t.use().QueryContext(ctx, query, args...)
		return err
	})
	return rows, err
}

// QueryRowContext implements gorm.Tx.
func (t *Tx) QueryRowContext(ctx context.Context, query string, args ...any) (row *sql.Row) {
	err := t.query(ctx, query, func(ctx context.Context, query string) error {
		row = t.use().QueryRowContext(ctx, query, args...)
		return row.Err()
	})
	if row == nil {
		return gormx.FailedRow(t.record.tx, err)
	}
	return row
}

func (t *Tx) query(ctx context.Context, query string, send func(context.Context, string) error) error {
	t.Queried.Store(true)
	r := t.record
	return r.send(func() error {
		query, err := r.prepareRead(query)
		if err != nil {
			return err
		}
		return send(r.shareQuery(ctx), query)
	})
}
