package table

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// outcome is what came of a write.
type outcome uint8

const (
	// failed is any error that has no outcome of its own.
	failed outcome = iota
	written
	// busy says that another transaction has a row, and leased that a lease is in the way.
	busy
	leased
	// stale says that a row has changed since the transaction's snapshot.
	stale
	deadlocked
	canceled
	readOnly
	// unusable says that the table, a column or a grant is missing.
	unusable
)

// dialect is the SQL that differs.
type dialect struct {
	// words fill in a statement: {now} is the database's clock in microseconds, and {seconds} in seconds.
	// {key} and {delete} keep a write from locking all rows that a scan would pass. {skip} locks the rows
	// that nobody else has, and {writable} is false on a read-only server.
	words *strings.Replacer
	// key, text and options are for the DDL.
	key, text, options string
	// begin starts a transaction in which each statement sees all that is committed.
	begin []string
	// autocommits is true if a statement outside a transaction commits.
	autocommits string
	// ddlCommits says that DDL ends the transaction.
	ddlCommits bool
	// keepsRowLocks says that a row stays locked although its write was undone.
	keepsRowLocks bool
	// transactional is a query with a row unless the table's writes cannot be rolled back. It takes
	// the schema and the name. It is empty where the lock statement itself fails on an unfit table.
	transactional string
	// leastWait is how long a write must have waited for the row to count as busy.
	leastWait time.Duration
	// waitsInSeconds, if set, reports whether within cannot wait for less than a second.
	waitsInSeconds func(engine.Conn) bool

	// upsert writes all of the rows, in order, or none. The transaction goes on after busy and leased.
	upsert func(ctx context.Context, s *statements, u upsert) (outcome, error)
	// within runs a statement that waits for rows no longer than about wait.
	within    func(ctx context.Context, s *statements, wait time.Duration, statement string) (int64, error)
	outcomeOf func(error) outcome
}

// upsert is a write that locks rows, whether they exist or not.
type upsert struct {
	ids []string
	// evicts says that ids are rowsOf a name, whose last lease is to be cleared away.
	evicts bool
	wait   time.Duration
}

// changes spells what happens to a row that exists, whose columns follow the prefix row. refuse turns
// a condition into a number that overflows, as one statement has no other way to fail as a whole.
func (u upsert) changes(row string, stamp int64, refuse string) string {
	refused, more := row+"leased <> 0", ""
	if u.evicts {
		refused = row + "expires_at > {now}"
		more = fmt.Sprintf(", lease = 0, expires_at = 0, leased = CASE WHEN %[1]sid = '%s' THEN 0 ELSE %[1]sleased END", row, u.ids[0])
	}
	return fmt.Sprintf("writes = %swrites + 1 + %s, holder = %d, used_at = {seconds}%s", row, fmt.Sprintf(refuse, refused), stamp, more)
}

const overflow = "CASE WHEN %s THEN 9223372036854775807 ELSE 0 END"

var dialects = map[string]*dialect{"postgres": postgresDialect, "mysql": mysqlDialect, "sqlite": sqliteDialect}

func open(dialectName, name string) (*sqltable.Table, *dialect, error) {
	const maxNameLength = 63
	t, err := sqltable.New(dialectName, name, maxNameLength)
	if err != nil {
		return nil, nil, err
	}
	d, known := dialects[dialectName]
	if !known {
		return nil, nil, fmt.Errorf("%w: a lock table is for postgres, mysql and sqlite, not %s", lock.ErrUnsupported, dialectName)
	}
	t.Words = d.words
	return t, d, nil
}

// exec sends a statement. An error that is only a refusal does not reach the logger as an error, nor
// the transaction's record as a failure.
func (e *Engine) exec(ctx context.Context, c engine.Conn, statement string, args ...any) (rows int64, err error) {
	statement = e.table.Render(statement)
	var failure error
	defer c.Trace(ctx, time.Now(), statement, args, &failure)
	failure = c.Tx.InTurn(func() error {
		result, sent := c.Pool.ExecContext(e.forStatement(ctx), statement, args...)
		if sent == nil {
			rows, sent = result.RowsAffected()
		}
		if err = sent; err == nil || e.isRefusal(c, e.outcomeOf(err)) {
			return nil
		}
		return err
	})
	if failure != nil {
		return 0, failure
	}
	return rows, err
}

func (e *Engine) isRefusal(c engine.Conn, o outcome) bool {
	return o == busy || o == leased || o == canceled || (o == stale || o == deadlocked) && (c.Tx == nil || !e.Traits().RollsBackUnseen)
}
