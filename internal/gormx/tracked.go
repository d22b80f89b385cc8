package gormx

import (
	"context"
	"database/sql"
	"sync/atomic"

	"gorm.io/gorm"
)

// TrackedTx notes how a transaction is used, which database/sql does not tell.
type TrackedTx struct {
	tx gorm.Tx
	// Used is set by any call, and Queried by a query.
	Used, Queried atomic.Bool
}

// Track puts a TrackedTx around the transaction of stmt.
func Track(stmt *gorm.Statement) *TrackedTx {
	t := &TrackedTx{tx: stmt.ConnPool.(gorm.Tx)}
	stmt.ConnPool = t
	return t
}

// Remove takes t off stmt, unless something else has taken its place.
func (t *TrackedTx) Remove(stmt *gorm.Statement) (removed bool) {
	if removed = stmt.ConnPool == t; removed {
		stmt.ConnPool = t.tx
	}
	return removed
}

func (t *TrackedTx) use() gorm.Tx {
	t.Used.Store(true)
	return t.tx
}

// Wrapped implements Wrapper.
func (t *TrackedTx) Wrapped() gorm.ConnPool { return t.use() }

// GetDBConn implements gorm.GetDBConnector.
func (t *TrackedTx) GetDBConn() (*sql.DB, error) { return dbOf(t.tx) }

// Commit implements gorm.Tx.
func (t *TrackedTx) Commit() error { return t.use().Commit() }

// Rollback implements gorm.Tx.
func (t *TrackedTx) Rollback() error { return t.use().Rollback() }

// StmtContext implements gorm.Tx.
func (t *TrackedTx) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	return t.use().StmtContext(ctx, stmt)
}

// PrepareContext implements gorm.Tx.
func (t *TrackedTx) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	return t.use().PrepareContext(ctx, query)
}

// ExecContext implements gorm.Tx.
func (t *TrackedTx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	return t.use().ExecContext(ctx, query, args...)
}

// QueryContext implements gorm.Tx.
func (t *TrackedTx) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	t.Queried.Store(true)
	return t.use().QueryContext(ctx, query, args...)
}

// QueryRowContext implements gorm.Tx.
func (t *TrackedTx) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	return t.use().QueryRowContext(ctx, query, args...)
}
