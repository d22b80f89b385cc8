package gormx

import (
	"context"
	"database/sql"
	"sync"

	"gorm.io/gorm"
)

// WatchRows returns a context for a query. It calls count with 1 while the query's rows are open,
// and with -1 when they are closed. Neither sql.Rows nor sql.Row tells that, but each has a context
// derived from the query's until then, and package context tells a parent that has an AfterFunc method.
func WatchRows(ctx context.Context, count func(change int)) context.Context {
	return rowsContext{ctx, context.WithoutCancel(ctx), count}
}

type rowsContext struct {
	context.Context
	// values hides the parent from package context, which would otherwise go straight to it.
	values context.Context
	count  func(int)
}

var never = make(chan struct{})

func (c rowsContext) Value(key any) any { return c.values.Value(key) }

func (c rowsContext) Done() <-chan struct{} {
	if done := c.Context.Done(); done != nil {
		return done
	}
	return never
}

// AfterFunc is called by package context for each derived context.
func (c rowsContext) AfterFunc(f func()) (stop func() bool) {
	c.count(1)
	ended := sync.OnceFunc(func() { c.count(-1) })
	cancel := context.AfterFunc(c.Context, func() {
		defer ended()
		f()
	})
	return func() bool {
		defer ended()
		return cancel()
	}
}

// FailRow has a refused Row call return db's error from Scan, where GORM would return a nil Row.
func FailRow(db *gorm.DB) {
	if many, called := db.Get("rows"); called && many == false && db.Error != nil {
		pool, _ := Unwrap(db.Statement.ConnPool)
		if _, pinned := pool.(*sql.Conn); pinned { // it would pass the context on to the driver
			pool, _ = Unwrap(db.ConnPool)
		}
		db.Statement.Dest = FailedRow(pool, db.Error)
	}
}

type failedContext struct {
	context.Context
	err error
}

func (c failedContext) Err() error { return c.err }

// FailedRow returns a Row whose Scan returns err. database/sql makes one only from a context's error.
func FailedRow(pool gorm.ConnPool, err error) *sql.Row {
	return pool.QueryRowContext(FailedContext(err), "")
}

// FailedContext has ended with err. Each call of database/sql that gets it returns err, and sends nothing.
func FailedContext(err error) context.Context {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	return failedContext{ended, err}
}
