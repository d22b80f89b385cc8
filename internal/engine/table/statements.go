package table

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// statements are those of one request, on one connection.
type statements struct {
	*Engine
	c     engine.Conn
	stamp int64
	// start and wait bound all their waits together.
	start time.Time
	wait  time.Duration
	// needsNewSnapshots refuses a PostgreSQL transaction that has one snapshot and cannot begin again.
	needsNewSnapshots bool
	// unproven says that a row is not in the transaction's snapshot. Its last holder may have committed
	// since, and the row been purged.
	unproven bool
	waited   bool
	// passes says that a busy row is passed over for another, so that a mistake costs little.
	passes bool
	// open says that the server has confirmed the transaction.
	open bool
}

func (e *Engine) on(c engine.Conn, wait time.Duration) *statements {
	return &statements{Engine: e, c: c, stamp: c.Tx.Stamp(), start: time.Now(), wait: wait}
}

func (s *statements) run(ctx context.Context, statement string, args ...any) (int64, error) {
	return s.exec(ctx, s.c, statement, args...)
}

// left may be lock.Forever.
func (s *statements) left() time.Duration {
	if s.wait <= 0 {
		return s.wait
	}
	return max(s.wait-time.Since(s.start), 0)
}

// write tries an upsert at once and, if a row is busy, for as long as it may wait.
func (s *statements) write(ctx context.Context, u upsert, mayWait bool) (outcome, error) {
	o, err := s.upsert(ctx, s, u)
	for least := s.leastWait; o == busy && !s.passes; least = 0 {
		u.wait = least
		if left := s.left(); mayWait && (left > least || left == lock.Forever) {
			u.wait = left
		}
		if u.wait == 0 {
			break
		}
		s.waited = true
		o, err = s.upsert(ctx, s, u)
	}
	return o, err
}

// forStatement lets an embedded database's statements run to their end. They are short, and a query that
// a driver abandons can keep its snapshot, after which that connection never gets the write lock.
func (e *Engine) forStatement(ctx context.Context) context.Context {
	if e.Traits().Embedded {
		return context.WithoutCancel(ctx)
	}
	return ctx
}

// keys returns the one column of a query.
func (e *Engine) keys(ctx context.Context, c engine.Conn, query string) (ids []string, _ error) {
	err := c.Query(e.forStatement(ctx), e.table.Render(query), nil, func(rows *sql.Rows) error {
		ids = append(ids, "")
		return rows.Scan(&ids[len(ids)-1])
	})
	return ids, err
}

// numbers returns a query's second column by its first.
func (e *Engine) numbers(ctx context.Context, c engine.Conn, query string) (map[string]int64, error) {
	found := map[string]int64{}
	return found, c.Query(e.forStatement(ctx), e.table.Render(query), nil, func(rows *sql.Rows) error {
		var id string
		var n int64
		err := rows.Scan(&id, &n)
		found[id] = n
		return err
	})
}

// apart is for reads outside a transaction, which must leave none open.
func (e *Engine) apart(c engine.Conn) *sqltable.Conn {
	return &sqltable.Conn{Table: e.table, Pool: c.Pool, Logger: c.Config.Logger}
}

// errUndone has a transaction rolled back without being a failure.
var errUndone = errors.New("rolled back")

var errWriterBusy = errors.New("another connection has the database's write lock")

// transaction runs fn in one of the table's own, on a *sql.Conn. It sends BEGIN and COMMIT as statements,
// because a driver's Commit takes no context. It commits if fn returns nil.
func (s *statements) transaction(ctx context.Context, fn func() error) (err error) {
	committed := false
	defer func() {
		if !committed {
			s.undo(ctx, err)
		}
	}()
	if err := s.beginOwn(ctx); err != nil {
		return err
	} else if err := fn(); err != nil {
		return err
	} else if _, err := s.run(ctx, "COMMIT"); err != nil {
		return err
	}
	committed = true
	// PostgreSQL reports success if a cancellation ends its wait for a standby.
	return ctx.Err()
}

func (s *statements) beginOwn(ctx context.Context) error {
	for _, statement := range s.begin {
		if _, err := s.run(ctx, statement); err != nil {
			return err
		}
	}
	if !s.Traits().OneLock {
		return nil
	}
	// Another writer says nothing about the name, so even a try waits for it.
	answer, err := s.Engine.Engine.Acquire(ctx, s.c, engine.Request{Wait: max(s.wait, time.Second)})
	if err == nil && !answer.Granted() {
		return errWriterBusy
	} else if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("waiting for the database's write lock: %w", err)
	}
	return err
}

// undo rolls back, and closes the connection unless cause is a refusal. A new one may reach another server.
func (s *statements) undo(ctx context.Context, cause error) {
	if s.Traits().Embedded { // closing a connection may lose an in-memory database
		_, _ = s.c.Pool.ExecContext(context.WithoutCancel(ctx), "ROLLBACK")
		return
	}
	if s.isContention(cause) {
		if _, err := s.run(ctx, "ROLLBACK"); err == nil {
			return
		}
	}
	s.discard()
}

func (s *statements) discard() {
	if conn, ok := s.c.Pool.(*sql.Conn); ok {
		gormx.Discard(conn)
	}
}

// isContention reports whether one of the table's own transactions has failed only because of another.
func (s *statements) isContention(err error) bool {
	return err != nil && (errors.Is(err, errUndone) || errors.Is(err, errWriterBusy) || errors.Is(err, errRolledBack) || s.isRefusal(s.c, s.outcomeOf(err)))
}
