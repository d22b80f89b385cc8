package table

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/mysql"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

var mysqlDialect = &dialect{
	words: strings.NewReplacer("{now}", "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))", "{seconds}", "UNIX_TIMESTAMP()",
		"{key}", "FORCE INDEX (PRIMARY)", "{delete}", "DELETE {table} FROM {table} FORCE INDEX (PRIMARY)",
		"{skip}", "FOR UPDATE SKIP LOCKED", "{writable}", "("+mysql.Writable+")"),
	key: "varbinary(40)", text: "blob", options: " ENGINE=InnoDB",
	// Without autocommit any earlier statement has opened a transaction, whose level cannot be set.
	begin:          []string{"COMMIT", "SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "START TRANSACTION"},
	autocommits:    "@@autocommit = 1",
	ddlCommits:     true,
	keepsRowLocks:  true,
	transactional:  "SELECT 1 FROM information_schema.tables WHERE table_schema = COALESCE(NULLIF(?, ''), DATABASE()) AND table_name = ? AND engine = 'InnoDB'",
	upsert:         mysqlUpsert,
	within:         mysqlWithin,
	waitsInSeconds: func(c engine.Conn) bool { return !mysql.IsMariaDB(c.Config.Dialector) },
	outcomeOf: func(err error) outcome {
		return map[uint64]outcome{1205: busy, 1969: busy, 1690: leased, 1020: stale, 1213: deadlocked, 1317: canceled,
			1047: readOnly, 1290: readOnly, 1792: readOnly, 1836: readOnly, 1036: readOnly,
			1046: unusable, 1049: unusable, 1054: unusable, 1142: unusable, 1143: unusable, 1146: unusable}[mysql.Number(err)]
	},
}

var errRolledBack = fmt.Errorf("%w: a name is busy, and with innodb_rollback_on_timeout that ends the transaction; turn it off", lock.ErrUnsupported)

var errCommitted = fmt.Errorf("%w: an earlier statement, such as DDL, has committed the transaction, so with LockTable it can hold no lock; "+
	"run DDL outside the transaction", lock.ErrUnsupported)

// mysqlUpsert starts a new row's count at random, so that it cannot pass for a purged one.
func mysqlUpsert(ctx context.Context, s *statements, u upsert) (outcome, error) {
	// Outside a transaction the rows would be free again at once. Only MariaDB can tell within the statement.
	committed := "FALSE"
	if mysql.IsMariaDB(s.c.Config.Dialector) {
		committed = "(@@in_transaction = 0 AND @@autocommit = 1)"
	} else if err := s.checkOpen(ctx); err != nil {
		return failed, err
	}
	var rows strings.Builder
	// An administrator can write on a read-only server.
	fmt.Fprintf(&rows, "('%s',%[2]d,%[2]d + "+overflow+",{seconds})", u.ids[0], s.stamp, "NOT {writable} OR "+committed)
	rest := fmt.Sprintf("',%[1]d,%[1]d,{seconds})", s.stamp)
	for _, id := range u.ids[1:] {
		rows.WriteString(",('" + id + rest)
	}
	_, err := mysqlWithin(ctx, s, u.wait, "INSERT INTO {table} (id, writes, holder, used_at) VALUES "+rows.String()+" ON DUPLICATE KEY UPDATE "+u.changes("", s.stamp, overflow))
	if err == nil {
		return written, nil
	}
	o := s.outcomeOf(err)
	if o != busy && o != leased {
		return o, err
	}
	var writable, rollsBack, ended bool
	switch err := s.c.Row(ctx, "SELECT "+mysql.Writable+", @@innodb_rollback_on_timeout, "+committed+" LIMIT 1", &writable, &rollsBack, &ended); {
	case err != nil:
		return failed, err
	case !writable:
		return failed, engine.ErrReadOnly
	case o == busy && rollsBack:
		return failed, errRolledBack
	case ended:
		return failed, errCommitted
	}
	return o, err
}

// checkOpen asks once a request about a caller's transaction, in which DDL is not refused before the first lock.
func (s *statements) checkOpen(ctx context.Context) error {
	if s.open || s.c.Tx == nil || s.c.Tx.BegunBy() != txstate.Caller {
		return nil
	}
	err := s.c.Tx.InTurn(func() error { return s.CheckOpen(ctx, s.c, nil) })
	s.open = err == nil
	if errors.Is(err, txstate.ErrEndedByServer) {
		return lock.Wrap(errCommitted, err)
	}
	return err
}

// mysqlWithin waits a second at most, because InnoDB goes on waiting for a client that has left.
// Only MariaDB can wait less, or has a setting for one statement.
func mysqlWithin(ctx context.Context, s *statements, wait time.Duration, statement string) (rows int64, err error) {
	if !s.waitsInSeconds(s.c) {
		limit := "1"
		if wait == 0 {
			limit = "0"
		} else if wait > 0 && wait < time.Second {
			limit += fmt.Sprintf(", max_statement_time = %.3f", max(wait.Seconds(), 0.01))
		}
		return s.run(ctx, "SET STATEMENT innodb_lock_wait_timeout = "+limit+" FOR "+statement)
	}
	if _, err := s.run(ctx, "SET @applock_row_wait = @@SESSION.innodb_lock_wait_timeout, SESSION innodb_lock_wait_timeout = 1"); err != nil {
		return 0, err
	}
	rows, err = s.run(ctx, statement)
	if _, unrestored := s.run(ctx, "SET SESSION innodb_lock_wait_timeout = @applock_row_wait, @applock_row_wait = NULL"); unrestored != nil {
		// This must not pass for a refusal, after which the connection would be used again.
		return 0, errors.New("restore innodb_lock_wait_timeout: " + errors.Join(err, unrestored).Error())
	}
	return rows, err
}
