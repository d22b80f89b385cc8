package engine

import (
	"context"
	"database/sql"
	"strconv"
	"sync"
	"time"

	"gorm.io/gorm"
)

// Conn sends SQL straight to a connection, past GORM's callbacks and its
// rewriting of placeholders, and traces it through the logger of Config.
type Conn struct {
	Pool   gorm.ConnPool
	Config *gorm.Config
	// Shared is set for a transaction, which goroutines may share.
	Shared Shared
	// Shown is needed for session locks, and for a request that announces its names.
	Shown *Shown
}

// Shared is locked for each statement, as a second one would break a connection that has rows open.
type Shared interface {
	sync.Locker
	// NoteError is told of a failure before the next statement can start.
	NoteError(error)
}

func (c Conn) lock() (unlock func(*error)) {
	if c.Shared == nil {
		return func(*error) {}
	}
	c.Shared.Lock()
	return func(err *error) {
		if *err != nil {
			c.Shared.NoteError(*err)
		}
		c.Shared.Unlock()
	}
}

// Exec runs a statement and returns the number of rows that it affected.
func (c Conn) Exec(ctx context.Context, query string, args ...any) (rows int64, err error) {
	defer c.trace(ctx, time.Now(), query, args, &err)
	defer c.lock()(&err)
	result, err := c.Pool.ExecContext(ctx, query, args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// Query calls scan for each row of a query.
func (c Conn) Query(ctx context.Context, query string, args []any, scan func(*sql.Rows) error) (err error) {
	defer c.trace(ctx, time.Now(), query, args, &err)
	defer c.lock()(&err)
	rows, err := c.Pool.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		if err := scan(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

// row scans the one row of a query.
func (c Conn) row(ctx context.Context, query string, dest ...any) (err error) {
	defer c.trace(ctx, time.Now(), query, nil, &err)
	defer c.lock()(&err)
	return c.Pool.QueryRowContext(ctx, query).Scan(dest...)
}

func (c Conn) trace(ctx context.Context, begin time.Time, query string, args []any, err *error) {
	c.Config.Logger.Trace(ctx, begin, func() (string, int64) {
		shown := make([]any, len(args))
		for i, arg := range args {
			shown[i] = printable(arg)
		}
		if filter, ok := c.Config.Logger.(gorm.ParamsFilter); ok {
			query, shown = filter.ParamsFilter(ctx, query, shown...)
		}
		return c.Config.Explain(query, shown...), -1
	}, *err)
}

// printable keeps a name's control characters from forging log lines.
func printable(arg any) any {
	if text, ok := arg.(string); ok {
		quoted := strconv.Quote(text)
		return quoted[1 : len(quoted)-1]
	}
	return arg
}
