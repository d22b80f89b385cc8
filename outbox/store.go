package outbox

import (
	"context"
	"fmt"
	"math/bits"
	"slices"
	"strconv"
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

// store runs a dialect's statements on one table. They bypass GORM's SQL log.
type store struct {
	*dialect
	*sqltable.Conn
	db *gorm.DB
	// hasDelays says that the table has not_before, and hasNoWait that the server knows noWait. A relay
	// sets them once it has inspected the table.
	inspected, hasDelays, hasNoWait bool
}

// open returns the table where a write through db would go.
func (t Table) open(db *gorm.DB) (*store, error) {
	if err := gormx.CheckOpen(db); err != nil {
		return nil, err
	}
	table, err := t.in(db.Name())
	if err != nil {
		return nil, err
	}
	source, err := sqltable.Source(db.WithContext(db.Statement.Context).Table(string(t)))
	if err != nil {
		return nil, err
	}
	d := dialects[db.Name()]
	table.Words = strings.NewReplacer("{now}", d.now)
	return &store{dialect: d, Conn: &sqltable.Conn{Table: table, Pool: source.Statement.ConnPool, Guard: txstate.Send}, db: source}, nil
}

// onSource opens the table for a call that takes no transaction.
func (t Table) onSource(db *gorm.DB) (*store, error) {
	s, err := t.open(db)
	switch {
	case err != nil:
		return nil, err
	case gormx.InTransaction(s.db):
		return nil, fmt.Errorf("%w: of the outbox's calls, only Add, AddAfter and Cancel take a transaction", applock.ErrInvalid)
	case db.DryRun:
		return nil, fmt.Errorf("%w: of the outbox's calls, only Add, AddAfter and Cancel support DryRun", applock.ErrUnsupported)
	}
	return s, nil
}

// changeUnlocked updates the rows of a condition that lists seq, and counts them. It skips those
// that are locked: a relay that waited for the transaction of a Cancel would delay every key.
func (s *store) changeUnlocked(ctx context.Context, set string, setArgs []any, condition string, conditionArgs []any) (int64, error) {
	if s.hasNoWait {
		n, err := s.Exec(ctx, s.noWait+fmt.Sprintf(s.update, set, condition), slices.Concat(setArgs, conditionArgs)...)
		if err == nil || !strings.Contains(err.Error(), mysqlLockTimeout) {
			return n, err
		}
	}
	first, second := setArgs, conditionArgs
	if s.conditionFirst {
		first, second = second, first
	}
	return s.Exec(ctx, fmt.Sprintf(s.updateUnlocked, set, condition), slices.Concat(first, second)...)
}

func (s *store) findSeqs(ctx context.Context, query string, args ...any) ([]int64, error) {
	return sqltable.Column[int64](ctx, s.Conn, query, args...)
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

// among returns what comes after a column's name to test for one or more values, and its arguments.
func (s *store) among(values []int64) (test string, args []any) {
	const short = 8
	if s.longList == "" || len(values) <= short {
		marks, args := list(values)
		return "IN " + marks, args
	}
	numbers := make([]string, len(values))
	for i, value := range values {
		numbers[i] = strconv.FormatInt(value, 10)
	}
	// The comment keeps a plan that was cached for a small table away from the lists of a large one.
	return fmt.Sprintf("%s /* %d */", s.longList, bits.Len(uint(len(values)))), []any{"{" + strings.Join(numbers, ",") + "}"}
}

// changeFound reads which rows match a condition, and runs a statement on the list of their
// seq. A statement with the condition itself could wait for a writer's open transaction.
func (s *store) changeFound(ctx context.Context, condition string, args []any, statement func(seqs string) string) (int64, error) {
	seqs, err := s.findSeqs(ctx, s.read+"SELECT seq FROM {table}"+s.committed+" WHERE "+condition, args...)
	if len(seqs) == 0 || err != nil {
		return 0, err
	}
	among, args := s.among(seqs)
	return s.Exec(ctx, statement(among), args...)
}
