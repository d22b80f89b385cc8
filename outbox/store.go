package outbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/sqltable"
	"github.com/gorm-applock/applock/internal/txstate"
)

// batchSize is the most rows that one INSERT or one list of IDs names. It keeps a statement
// below SQL Server's 2,100 parameters, and below the 5,000 locks at which it locks the table.
const batchSize = 256

// store sends statements about one table straight to a pool or a transaction, so that no
// plugin reroutes them and no payload reaches the SQL log.
type store struct {
	*dialect
	names *strings.Replacer
	conn  gorm.ConnPool
	// hasDelays says that the table has not_before. A relay sets it once it has inspected the table.
	inspected, hasDelays bool
}

func (t Table) open(db *gorm.DB) (*store, error) {
	if err := gormx.CheckOpen(db); err != nil {
		return nil, err
	}
	if db.Error != nil {
		return nil, db.Error
	}
	s, err := t.storeFor(db.Name())
	if err != nil {
		return nil, err
	}
	s.conn = db.Statement.ConnPool
	return s, nil
}

// onSource opens the table, outside any transaction, where db would send a write to it.
func (t Table) onSource(db *gorm.DB) (*store, error) {
	s, err := t.open(db)
	switch {
	case err != nil:
		return nil, err
	case gormx.InTransaction(db):
		return nil, fmt.Errorf("%w: of the outbox's calls, only Add and AddAfter take a transaction", applock.ErrInvalid)
	case db.DryRun:
		return nil, fmt.Errorf("%w: of the outbox's calls, only Add and AddAfter support DryRun", applock.ErrUnsupported)
	}
	s.conn = gormx.OnSource(db.WithContext(db.Statement.Context).Table(string(t))).Statement.ConnPool
	return s, nil
}

// render fills in the table and the clock, and spells each ? as the driver wants it.
func (s *store) render(query string) string {
	lap := withoutDelays
	if s.hasDelays {
		lap = s.withDelays
	}
	return sqltable.NumberParameters(s.names.Replace(lap.Replace(query)), s.parameter)
}

func (s *store) updateOf(assignments, condition string) string {
	return fmt.Sprintf(s.update, assignments, condition)
}

func (s *store) exec(ctx context.Context, query string, args ...any) (result sql.Result, err error) {
	err = txstate.Send(s.conn, func() error {
		if s.declares && slices.ContainsFunc(args, hasLength) {
			result, err = sqltable.ExecDeclared(ctx, s.conn, s.render(query), args...)
		} else {
			result, err = s.conn.ExecContext(ctx, s.render(query), args...)
		}
		return err
	})
	return result, err
}

func hasLength(arg any) bool {
	switch arg.(type) {
	case string, []byte:
		return true
	}
	return false
}

// change runs a statement and counts the rows that it changed.
func (s *store) change(ctx context.Context, query string, args ...any) (int64, error) {
	result, err := s.exec(ctx, query, args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// selectAll scans each row of a query into the fields of a new T.
func selectAll[T any](ctx context.Context, s *store, fields func(*T) []any, query string, args ...any) (all []T, err error) {
	// SQL Server gives up a read without locks if a row moves under it.
	const dataMoved, tries = 601, 4
	for range tries {
		var raised interface{ SQLErrorNumber() int32 }
		if all, err = selectOnce(ctx, s, fields, query, args); !errors.As(err, &raised) || raised.SQLErrorNumber() != dataMoved {
			break
		}
	}
	return all, err
}

func selectOnce[T any](ctx context.Context, s *store, fields func(*T) []any, query string, args []any) ([]T, error) {
	rows, err := s.conn.QueryContext(ctx, s.render(query), args...)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	var all []T
	for rows.Next() {
		var row T
		if err := rows.Scan(fields(&row)...); err != nil {
			return nil, err
		}
		all = append(all, row)
	}
	if err := rows.Err(); err != nil {
		return nil, err
	}
	return all, nil
}

// list returns "(?, ?, ...)" and its arguments for one or more values. It repeats the last
// up to a power of two, so that drivers and servers cache few statements.
func list[T any](values []T) (marks string, args []any) {
	args = make([]any, 1<<bits.Len(uint(len(values)-1)))
	for i := range args {
		args[i] = values[min(i, len(values)-1)]
	}
	return "(?" + strings.Repeat(", ?", len(args)-1) + ")", args
}

// changeFound reads which rows match a condition, and runs a statement on the list of their
// seq. A statement with the condition itself could wait for a writer's open transaction.
func (s *store) changeFound(ctx context.Context, condition string, args []any, statement func(seqs string) string) (int64, error) {
	seqs, err := s.findSeqs(ctx, s.read+"SELECT seq FROM {table}"+s.committed+" WHERE "+condition, args...)
	if len(seqs) == 0 || err != nil {
		return 0, err
	}
	marks, args := list(seqs)
	return s.change(ctx, statement(marks), args...)
}
