package engine

import (
	"context"
	"database/sql"
	"strconv"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/txstate"
)

// Conn sends SQL straight to a connection, past GORM's callbacks and its
// rewriting of placeholders, and traces it through the logger of Config.
type Conn struct {
	Pool   gorm.ConnPool
	Config *gorm.Config
	// Tx is set for a transaction, in which each statement takes its turn.
	Tx *txstate.Record
	// Shown is needed for session locks, and for a request that announces its names.
	Shown *Shown
}

// Exec runs a statement and returns the number of rows that it affected.
func (c Conn) Exec(ctx context.Context, query string, args ...any) (rows int64, err error) {
	defer c.Trace(ctx, time.Now(), query, args, &err)
	err = c.Tx.InTurn(func() error {
		result, err := c.Pool.ExecContext(ctx, query, args...)
		if err == nil {
			rows, err = result.RowsAffected()
		}
		return err
	})
	return rows, err
}

// Query calls scan for each row of a query.
func (c Conn) Query(ctx context.Context, query string, args []any, scan func(*sql.Rows) error) (err error) {
	defer c.Trace(ctx, time.Now(), query, args, &err)
	return c.Tx.InTurn(func() error {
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
	})
}

// Row scans the one row of a query.
func (c Conn) Row(ctx context.Context, query string, dest ...any) (err error) {
	defer c.Trace(ctx, time.Now(), query, nil, &err)
	return c.Tx.InTurn(func() error { return c.Pool.QueryRowContext(ctx, query).Scan(dest...) })
}

// Trace logs a statement that began at begin, and ended with *err.
func (c Conn) Trace(ctx context.Context, begin time.Time, query string, args []any, err *error) {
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
