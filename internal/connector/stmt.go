package connector

import (
	"context"
	"database/sql/driver"
)

type contextStmt interface {
	driver.Stmt
	driver.StmtExecContext
	driver.StmtQueryContext
}

// stmt is a prepared statement, whose calls would otherwise reach the driver past conn.
type stmt struct {
	contextStmt
	conn *conn
}

// columnConverter is the deprecated driver.ColumnConverter.
type columnConverter interface {
	ColumnConverter(int) driver.ValueConverter
}

// wrapStmt is wrap for a statement.
func (c *conn) wrapStmt(inner driver.Stmt) driver.Stmt {
	withContext, ok := inner.(contextStmt)
	if !ok {
		return inner
	} else if converter, ok := inner.(columnConverter); ok {
		return struct {
			stmt
			columnConverter
		}{stmt{withContext, c}, converter}
	}
	return stmt{withContext, c}
}

// CheckNamedValue implements driver.NamedValueChecker.
func (s stmt) CheckNamedValue(value *driver.NamedValue) error {
	if checker, ok := s.contextStmt.(driver.NamedValueChecker); ok {
		return checker.CheckNamedValue(value)
	}
	return s.conn.CheckNamedValue(value)
}

// ExecContext implements driver.StmtExecContext.
func (s stmt) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	if err := s.conn.sendBegin(ctx); err != nil {
		return nil, err
	}
	result, err := s.contextStmt.ExecContext(ctx, args)
	s.conn.noteError(err)
	return result, err
}

// QueryContext implements driver.StmtQueryContext.
func (s stmt) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	if err := s.conn.sendBegin(ctx); err != nil {
		return nil, err
	}
	return s.contextStmt.QueryContext(ctx, args)
}
