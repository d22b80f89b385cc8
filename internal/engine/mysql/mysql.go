// Package mysql locks with GET_LOCK, on MySQL and MariaDB.
package mysql

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

// Engine implements engine.Engine. Its statements carry hashes and no parameters,
// which would cost a round trip to prepare.
type Engine struct {
	engine.Defaults
	// last is where the last statement ran. Each checks that it is there too, before it locks.
	last atomic.Pointer[place]
	// servers has a *server for each id.
	servers sync.Map
	// snapshotAtBegin is set once it is known whether a transaction has a snapshot before its first statement.
	snapshotAtBegin atomic.Pointer[bool]
	// batching is set once it is known how the server takes several statements in one message.
	batching atomic.Pointer[batching]
}

func (*Engine) Needed(_, neverGranted []lock.Lock) []lock.Lock { return neverGranted }

func (*Engine) Traits() engine.Traits {
	return engine.Traits{Rules: txstate.Rules{RollsBackUnseen: true, LocksOutlive: true}, FirstReadFixesSnapshot: true}
}

// Name is a lock's server-wide name. The format never changes.
func Name(database string, key lock.Key) string {
	sum := sha256.Sum256([]byte(database + "\x00" + key.Principal + "\x00" + key.Name))
	return hex.EncodeToString(sum[:])
}

func (m *Engine) Acquire(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	m.forgetOldSurvey()
	if err := m.learnSnapshot(ctx, c, r); err != nil {
		return engine.Answer{}, err
	}
	answer, err := m.acquire(ctx, c, r)
	if early := m.snapshotAtBegin.Load(); early != nil {
		answer.AfterSnapshot = *early
	}
	if at := m.last.Load(); at != nil && at.replicates && answer.Granted() && !r.SingleWriter {
		answer.Warning = warnReplicates
	}
	return answer, err
}

func (m *Engine) acquire(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	switch {
	case r.Owner == engine.Session:
		return m.lockSession(ctx, c, r)
	case r.Limit > 0:
		return m.lockFree(ctx, c, r)
	}
	// It stops at the first name that is not granted.
	position, refusal, err := m.walk(ctx, c, r, func(calls *strings.Builder, database string, i int) {
		fmt.Fprintf(calls, "CASE GET_LOCK('%s', %s) WHEN 1 THEN NULL WHEN 0 THEN %d ELSE -%[3]d END",
			Name(database, r.Locks[i].Key), mysqlWait(r.Wait, i, r.Locks[i].NoWait), i+1)
		calls.WriteString(mysqlAnnouncement(r, r.Locks[i].Key))
	})
	switch {
	case err != nil || refusal.Code != 0:
		return refusal, err
	case position == 0:
		return engine.Answer{Code: engine.Granted}, nil
	}
	_, err = m.release(ctx, c, lock.Keys(r.Locks[:position-1]))
	return engine.Answer{Code: engine.TimedOut, At: position - 1}, err
}

// walk evaluates an expression for each lock until one is not NULL, and returns that value, or else
// 0. The value is the lock's position, negated if its wait was interrupted. If the server broke the
// statement off, walk releases all that it may have taken and returns a refusal.
func (m *Engine) walk(ctx context.Context, c engine.Conn, r engine.Request, write func(calls *strings.Builder, database string, i int), more ...lock.Key) (int, engine.Answer, error) {
	start := time.Now()
	locks := r.Locks
	position, err := m.evaluate(ctx, c, func(at place) string {
		var calls strings.Builder
		calls.Grow(220 * len(locks))
		for i := range locks {
			write(&calls, at.database, i)
			calls.WriteString(", ")
		}
		return "COALESCE(" + at.refusal(r.SingleWriter) + ", " + calls.String() + "0)"
	})
	var refusal engine.Answer
	switch number := mysqlNumber(err); {
	case number == mysqlDeadlock || number == mysqlUserLockDeadlock:
		refusal = engine.Answer{Code: engine.Deadlock, Cause: err}
	case number == mysqlStatementTimeout || number == mariaStatementTimeout:
		refusal = engine.Answer{Code: engine.TimedOut, Cause: err}
	case number == mysqlInterrupted:
		refusal = engine.Answer{Code: engine.Canceled, Cause: err}
	case err != nil:
		return 0, engine.Answer{}, err
	case !position.Valid:
		return 0, engine.Answer{}, engine.ErrNoCode
	case refusals[position.Int64] != nil:
		return 0, engine.Answer{Code: engine.Invalid, Cause: refusals[position.Int64]}, nil
	case position.Int64 >= 0:
		return int(position.Int64), engine.Answer{}, nil
	default:
		// KILL QUERY and the limit on statements look alike. Each server runs one of the comments.
		waited, limit := time.Since(start), 0.0
		if err := c.Row(ctx, "SELECT /*M! 1000 * @@max_statement_time + */ /*!50700 @@max_execution_time + */ 0", &limit); err != nil {
			return 0, engine.Answer{}, err
		}
		refusal = engine.Interrupted(int(-position.Int64)-1, waited, time.Duration(limit*float64(time.Millisecond)), "limit on statements")
	}
	_, err = m.release(ctx, c, append(lock.Keys(locks), more...))
	return 0, refusal, err
}

// mysqlWait is what is left of wait for the name at position i. MariaDB honours
// fractions of a second; MySQL would round them, perhaps to 0.
func mysqlWait(wait time.Duration, i int, noWait bool) string {
	ms := engine.Milliseconds(wait)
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
func (m *Engine) release(ctx context.Context, c engine.Conn, keys []lock.Key) (bool, error) {
	if len(keys) == 0 {
		return true, nil
	}
	all, err := m.evaluate(ctx, c, func(at place) string { return releaseAll(at.database, keys) })
	return all.Int64 == 1, err
}

// releaseAll is an expression that is 1 if all keys were held.
func releaseAll(database string, keys []lock.Key) string {
	var calls strings.Builder
	calls.Grow(100 * len(keys))
	for _, key := range keys {
		fmt.Fprintf(&calls, ", IFNULL(RELEASE_LOCK('%s'), 0)", Name(database, key))
	}
	return "LEAST(1" + calls.String() + ")"
}

func (m *Engine) Held(ctx context.Context, c engine.Conn, granted lock.Lock) (lock.Mode, error) {
	held, err := m.evaluate(ctx, c, func(at place) string {
		return "IS_USED_LOCK('" + Name(at.database, granted.Key) + "') = CONNECTION_ID()"
	})
	if held.Int64 == 1 {
		return lock.Exclusive, err
	}
	return lock.NoLock, err
}
