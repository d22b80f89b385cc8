package sqltable

import (
	"context"
	"errors"
	"strings"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock/internal/gormx"
)

// Conn sends a table's statements straight to a pool or a transaction, so that no scope,
// condition or plugin of the caller's applies. Outside a transaction each statement commits,
// whatever the session's autocommit. A Conn is not safe for concurrent use.
type Conn struct {
	*Table
	Pool gorm.ConnPool
	// Guard, if set, runs each statement. It keeps statements out of a transaction that has ended.
	Guard func(pool gorm.ConnPool, statement string, send func() error) error
	// Logger, if set, gets each statement without its arguments, which hold users' data.
	Logger logger.Interface

	// noAutocommit is set for good by the first session that has it off. asked is the time of the
	// last look.
	noAutocommit bool
	asked        time.Time
	// last spares the rendering of a statement that is sent many times in a row.
	last struct {
		words          *strings.Replacer
		statement, sql string
	}
}

// Exec runs a statement and returns how many rows it changed.
func (c *Conn) Exec(ctx context.Context, statement string, args ...any) (int64, error) {
	return c.send(ctx, statement, func(pool gorm.ConnPool, statement string) (int64, error) {
		if c.dialect.declares && len(args) > 0 {
			return execDeclared(ctx, pool, statement, args)
		}
		result, err := pool.ExecContext(ctx, statement, args...)
		if err != nil {
			return 0, err
		}
		return result.RowsAffected()
	})
}

// Select scans each row of a query into the fields of one T, and returns a copy for each.
func Select[T any](ctx context.Context, c *Conn, fields func(*T) []any, query string, args ...any) (all []T, err error) {
	// SQL Server gives up a read without locks if a row moves under it.
	const dataMoved, tries = 601, 4
	for range tries {
		_, err = c.send(ctx, query, func(pool gorm.ConnPool, query string) (_ int64, err error) {
			all, err = scanAll(ctx, pool, fields, query, args)
			return int64(len(all)), err
		})
		if ErrorNumber(err) != dataMoved {
			break
		}
	}
	return all, err
}

// Column returns the values of a query that has one column.
func Column[T any](ctx context.Context, c *Conn, query string, args ...any) ([]T, error) {
	return Select(ctx, c, only[T], query, args...)
}

func only[T any](value *T) []any { return []any{value} }

func scanAll[T any](ctx context.Context, pool gorm.ConnPool, fields func(*T) []any, query string, args []any) (all []T, _ error) {
	rows, err := pool.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	var row T
	into := fields(&row)
	for err == nil && rows.Next() {
		err = rows.Scan(into...)
		all = append(all, row)
	}
	if err := errors.Join(err, rows.Err(), rows.Close()); err != nil {
		return nil, err
	}
	return all, nil
}

// send renders a statement, and has run send it to the right pool or transaction.
func (c *Conn) send(ctx context.Context, statement string, run func(gorm.ConnPool, string) (int64, error)) (rows int64, err error) {
	if c.last.statement != statement || c.last.words != c.Words {
		c.last.words, c.last.statement, c.last.sql = c.Words, statement, c.Render(statement)
	}
	statement, began := c.last.sql, time.Now()
	runOn := func(pool gorm.ConnPool) (err error) {
		rows, err = run(pool, statement)
		return err
	}
	if _, inTransaction := c.Pool.(gorm.TxCommitter); !inTransaction {
		err = c.committed(ctx, runOn)
	} else if c.Guard != nil {
		err = c.Guard(c.Pool, statement, func() error { return runOn(c.Pool) })
	} else {
		err = runOn(c.Pool)
	}
	if c.Logger != nil {
		c.Logger.Trace(ctx, began, func() (string, int64) { return statement, rows }, err)
	}
	return rows, err
}

// committed runs a statement outside a transaction. Without autocommit it begins one, or a read
// would keep its snapshot and a write would never commit.
func (c *Conn) committed(ctx context.Context, run func(gorm.ConnPool) error) error {
	switch on, err := c.Autocommit(ctx); {
	case err != nil:
		return err
	case on:
		return run(c.Pool)
	default:
		return c.transaction(ctx, run)
	}
}

// Autocommit reports whether the pool's sessions commit each statement. It asks again each second,
// because new connections can get another default.
func (c *Conn) Autocommit(ctx context.Context) (bool, error) {
	if c.dialect.autocommit != "" && !c.noAutocommit && time.Since(c.asked) > time.Second {
		on, err := scanAll(ctx, c.Pool, only[bool], c.dialect.autocommit, nil)
		if err != nil {
			return false, err
		}
		c.noAutocommit, c.asked = len(on) == 0 || !on[0], time.Now()
	}
	return !c.noAutocommit, nil
}

func (c *Conn) transaction(ctx context.Context, run func(gorm.ConnPool) error) error {
	pool, _ := gormx.Unwrap(c.Pool)
	tx, err := gormx.Begin(ctx, pool, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if err := run(tx); err != nil {
		return err
	}
	return tx.Commit()
}

// Source returns the handle that a write through db would use, which is a transaction if db is
// in one.
func Source(db *gorm.DB) (*gorm.DB, error) {
	if err := gormx.CheckOpen(db); err != nil {
		return nil, err
	}
	source := gormx.OnSource(db)
	return source, source.Error
}
