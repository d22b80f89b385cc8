package engine

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// mysql serves MySQL and MariaDB. Its statements carry hashes and no parameters,
// which would cost a round trip to prepare.
type mysql struct {
	// database is the last DATABASE() seen. Each statement checks it before it locks.
	database atomic.Pointer[string]
}

var (
	_ Server         = (*mysql)(nil)
	_ LateReleaser   = (*mysql)(nil)
	_ RollbackProber = (*mysql)(nil)
)

func (*mysql) Needed(_, neverGranted []lock.Lock) []lock.Lock { return neverGranted }

func (*mysql) Savepoints() Savepoints {
	return Savepoints{Set: "SAVEPOINT ", RollbackTo: "ROLLBACK TO SAVEPOINT "}
}

func (*mysql) InTransaction(ctx context.Context, c Conn, after Fault) bool {
	return gormx.ProbeMySQL(ctx, c.Config.Dialector, c.Pool, after == Transient || after == Stale) == nil
}

func (*mysql) Effective(lock.Mode) lock.Mode { return lock.Exclusive }

// mysqlName is a lock's server-wide name. The format never changes.
func mysqlName(database string, key lock.Key) string {
	sum := sha256.Sum256([]byte(database + "\x00" + key.Principal + "\x00" + key.Name))
	return hex.EncodeToString(sum[:])
}

const mysqlDatabase = "CAST(IFNULL(DATABASE(), '') AS BINARY)"

func mysqlDatabaseIs(name string) string {
	return mysqlDatabase + " = x'" + hex.EncodeToString([]byte(name)) + "'"
}

// evaluate returns the integer expression that build makes for the connection's
// database. It takes a second try if the database is not the one last seen.
func (m *mysql) evaluate(ctx context.Context, c Conn, build func(database string) string) (sql.NullInt64, error) {
	assumed := m.lastDatabase()
	for {
		var actual string
		var value sql.NullInt64
		query := "SELECT " + mysqlDatabase + ", IF(" + mysqlDatabaseIs(assumed) + ", " + build(assumed) + ", NULL)"
		if err := c.row(ctx, query, &actual, &value); err != nil || actual == assumed {
			return value, err
		}
		assumed = actual
		m.database.Store(&actual)
	}
}

func (m *mysql) lastDatabase() string {
	if database := m.database.Load(); database != nil {
		return *database
	}
	return ""
}

// mysqlWritable is false on a replica. Aurora marks its readers with innodb_read_only alone.
const mysqlWritable = "CONCAT(@@read_only) IN ('0', 'OFF') AND NOT @@innodb_read_only"

func (m *mysql) Acquire(ctx context.Context, c Conn, r Request) (Answer, error) {
	switch {
	case r.Owner == Session:
		return m.lockSession(ctx, c, r)
	case r.Limit > 0:
		return m.lockFree(ctx, c, r)
	}
	// It stops at the first name that is not granted.
	position, refusal, err := m.walk(ctx, c, r.Locks, func(calls *strings.Builder, database string, i int) {
		fmt.Fprintf(calls, "CASE GET_LOCK('%s', %s) WHEN 1 THEN NULL WHEN 0 THEN %d ELSE -%[3]d END",
			mysqlName(database, r.Locks[i].Key), mysqlWait(r.Wait, i, r.Locks[i].NoWait), i+1)
		calls.WriteString(mysqlAnnouncement(r, r.Locks[i].Key))
	})
	switch {
	case err != nil || refusal.Code != 0:
		return refusal, err
	case position == 0:
		return Answer{Code: Granted}, nil
	}
	_, err = m.release(ctx, c, keysOf(r.Locks[:position-1]))
	return Answer{Code: TimedOut, At: position - 1}, err
}

// walk evaluates an expression for each lock until one is not NULL, and returns that value, or else
// 0. The value is the lock's position, negated if its wait was interrupted. If the server broke the
// statement off, walk releases all that it may have taken and returns a refusal.
func (m *mysql) walk(ctx context.Context, c Conn, locks []lock.Lock, write func(calls *strings.Builder, database string, i int), more ...lock.Key) (int, Answer, error) {
	start := time.Now()
	const readOnly = math.MaxInt32
	position, err := m.evaluate(ctx, c, func(database string) string {
		var calls strings.Builder
		calls.Grow(220 * len(locks))
		for i := range locks {
			write(&calls, database, i)
			calls.WriteString(", ")
		}
		return "COALESCE(IF(" + mysqlWritable + ", NULL, " + strconv.Itoa(readOnly) + "), " + calls.String() + "0)"
	})
	var refusal Answer
	switch number := mysqlNumber(err); {
	case number == mysqlDeadlock || number == mysqlUserLockDeadlock:
		refusal = Answer{Code: Deadlock, Cause: err}
	case number == mysqlStatementTimeout || number == mariaStatementTimeout:
		refusal = Answer{Code: TimedOut, Cause: err}
	case number == mysqlInterrupted:
		refusal = Answer{Code: Canceled, Cause: err}
	case err != nil:
		return 0, Answer{}, err
	case !position.Valid:
		return 0, Answer{}, ErrNoCode
	case position.Int64 == readOnly:
		return 0, onReplica, nil
	case position.Int64 >= 0:
		return int(position.Int64), Answer{}, nil
	default:
		// KILL QUERY and the limit on statements look alike. Each server runs one of the comments.
		waited, limit := time.Since(start), 0.0
		if err := c.row(ctx, "SELECT /*M! 1000 * @@max_statement_time + */ /*!50700 @@max_execution_time + */ 0", &limit); err != nil {
			return 0, Answer{}, err
		}
		refusal = interrupted(int(-position.Int64)-1, waited, time.Duration(limit*float64(time.Millisecond)), "limit on statements")
	}
	_, err = m.release(ctx, c, append(keysOf(locks), more...))
	return 0, refusal, err
}

func keysOf(locks []lock.Lock) []lock.Key {
	keys := make([]lock.Key, len(locks))
	for i, l := range locks {
		keys[i] = l.Key
	}
	return keys
}

// mysqlWait is what is left of wait for the name at position i. MariaDB honours
// fractions of a second; MySQL would round them, perhaps to 0.
func mysqlWait(wait time.Duration, i int, noWait bool) string {
	ms := milliseconds(wait)
	switch {
	case ms == 0 || noWait:
		return "0"
	case ms < 0:
		return "31536000" // a year: MariaDB refuses a negative timeout
	}
	left := fmt.Sprintf("%d.%03d", ms/1000, ms%1000)
	if i > 0 {
		// NOW is the statement's start, and SYSDATE the present.
		left = "GREATEST(0, " + left + " - TIMESTAMPDIFF(MICROSECOND, NOW(6), SYSDATE(6)) / 1e6)"
	}
	return "/*!50700 CEIL*/(" + left + ")" // a comment that only MySQL runs
}

// release reports whether all keys were held.
func (m *mysql) release(ctx context.Context, c Conn, keys []lock.Key) (bool, error) {
	if len(keys) == 0 {
		return true, nil
	}
	all, err := m.evaluate(ctx, c, func(database string) string {
		var calls strings.Builder
		calls.Grow(100 * len(keys))
		for _, key := range keys {
			fmt.Fprintf(&calls, ", IFNULL(RELEASE_LOCK('%s'), 0)", mysqlName(database, key))
		}
		return "LEAST(1" + calls.String() + ")"
	})
	return all.Int64 == 1, err
}

func (m *mysql) Held(ctx context.Context, c Conn, _ Owner, key lock.Key) (lock.Mode, error) {
	held, err := m.evaluate(ctx, c, func(database string) string {
		return "IS_USED_LOCK('" + mysqlName(database, key) + "') = CONNECTION_ID()"
	})
	if held.Int64 == 1 {
		return lock.Exclusive, err
	}
	return lock.NoLock, err
}

func (m *mysql) ReleaseAll(ctx context.Context, c Conn, keys []lock.Key) error {
	all, err := m.release(ctx, c, keys)
	if err == nil && !all {
		return errors.New("RELEASE_LOCK found a lock that the session did not hold")
	}
	return err
}
