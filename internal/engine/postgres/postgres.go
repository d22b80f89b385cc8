// Package postgres locks with PostgreSQL's advisory locks.
package postgres

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Engine implements engine.Engine.
type Engine struct {
	engine.Defaults
	// snapshotByDefault says that the last connection's default level was repeatable read or serializable.
	snapshotByDefault atomic.Bool
	// pgpool is set once it is known whether Pgpool-II is in front of the server.
	pgpool atomic.Pointer[bool]
}

func (*Engine) Traits() engine.Traits { return engine.Traits{} }

func (*Engine) Effective(mode lock.Mode) lock.Mode {
	if mode == lock.Shared || mode == lock.IntentShared {
		return lock.Shared
	}
	return lock.Exclusive
}

// Key is a lock's advisory key. The format never changes.
func Key(key lock.Key) int64 {
	text := key.Name
	if key.Principal != lock.Public {
		text = key.Principal + "\x00" + text
	}
	sum := sha256.Sum256([]byte(text))
	return int64(binary.LittleEndian.Uint64(sum[:]))
}

// What the lock statements answer, as their number of rows: that is all that Exec sees of a
// batch, and cheaper than reading a row. None is 0, so that no answer is no grant.
const (
	pgGranted = iota + 1
	pgGrantedAfterWait
	pgTimedOut
	pgCanceled
	pgDeadlock
	pgStale
	pgStandby
	pgAnswers
)

const pgSnapshotIsFixed = `current_setting('transaction_isolation') IN ('repeatable read', 'serializable')`

// A primary that was switched over is read-only by the server's own configuration. A role, a session
// or a transaction may be read-only on one that still takes writes. The list of settings is slow to read.
const (
	pgMayBeDemoted = `(pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean)`
	pgDemoted      = `(pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean AND EXISTS (
		SELECT FROM pg_show_all_settings() WHERE name = 'default_transaction_read_only' AND source IN ('configuration file', 'command line')))`
)

// pgLockOne is the common case as one preparable statement. CASE fixes the order
// of evaluation, and OFFSET 0 has the old setting read first. A failed wait aborts
// the transaction.
const pgLockOne = `SELECT generate_series(1, CASE
	WHEN NOT $3::boolean AND ` + pgSnapshotIsFixed + ` THEN 6
	WHEN ` + pgDemoted + ` THEN 7
	WHEN pg_try_advisory_xact_lock{_shared}($1::bigint) THEN 1
	WHEN $2::text = '' THEN 3
	WHEN set_config('lock_timeout', $2::text, true) IS NULL THEN NULL
	WHEN pg_advisory_xact_lock{_shared}($1::bigint) IS NULL THEN NULL
	WHEN set_config('lock_timeout', setting.before, true) IS NOT NULL THEN 2
END) FROM (SELECT current_setting('lock_timeout') AS before OFFSET 0) AS setting`

var pgLockOneIn = map[lock.Mode]string{
	lock.Exclusive: strings.ReplaceAll(pgLockOne, "{_shared}", ""),
	lock.Shared:    strings.ReplaceAll(pgLockOne, "{_shared}", "_shared"),
}

// pgLockMany takes any number of keys in order under one deadline. Its inner block
// is a subtransaction, so a refusal frees the keys before it and leaves the
// transaction usable. It adds 8 times the index of the refused key to its answer.
// Each expression that a block runs is planned anew, so few are on the way to a free key.
const pgLockMany = `DO $$
DECLARE keys bigint[] := '{%[1]s}'; answer int; at int; before text; left_ms bigint;
BEGIN
	IF ` + pgMayBeDemoted + ` OR (NOT %[5]t AND ` + pgSnapshotIsFixed + `) THEN
		answer := CASE WHEN ` + pgDemoted + ` THEN 7 WHEN NOT %[5]t AND ` + pgSnapshotIsFixed + ` THEN 6 END;
	END IF;
	IF answer IS NULL THEN
		BEGIN
			FOR i IN 1..%[7]d LOOP
				CONTINUE WHEN CASE WHEN ('{%[2]s}'::boolean[])[i] THEN pg_try_advisory%[6]s_lock_shared(keys[i]) ELSE pg_try_advisory%[6]s_lock(keys[i]) END;
				at := i - 1;
				before := current_setting('lock_timeout');
				left_ms := ceil(%[4]d - 1000 * extract(epoch FROM clock_timestamp() - statement_timestamp()));
				IF NOT ('{%[3]s}'::boolean[])[i] OR (%[4]d >= 0 AND left_ms <= 0) THEN RAISE lock_not_available; END IF;
				PERFORM set_config('lock_timeout', greatest(left_ms, 0)::text, true);
				IF ('{%[2]s}'::boolean[])[i] THEN PERFORM pg_advisory%[6]s_lock_shared(keys[i]); ELSE PERFORM pg_advisory%[6]s_lock(keys[i]); END IF;
				PERFORM set_config('lock_timeout', before, true);
				answer := 2;
			END LOOP;
		EXCEPTION
			WHEN lock_not_available THEN answer := 8 * coalesce(at, 0) + 3;
			WHEN query_canceled THEN answer := 8 * coalesce(at, 0) + 4;
			WHEN deadlock_detected THEN answer := 8 * coalesce(at, 0) + 5;
		END;
	END IF;
	PERFORM set_config('applock.answer', coalesce(answer, 1)::text, %[8]t);
END $$; `

const (
	pgLastAnswer   = "current_setting('applock.answer')::int"
	pgSelectAnswer = "SELECT generate_series(1, " + pgLastAnswer + ")"
)

func (p *Engine) Acquire(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	start := time.Now()
	acquire := p.lockTransaction
	switch {
	case r.Owner == engine.Session:
		acquire = p.lockSession
	case r.Limit > 0:
		acquire = p.lockFree
	case r.Unused && !r.AllowStale:
		acquire = p.lockFirst
	}
	answer, err := acquire(ctx, c, r)
	if err != nil || answer.Code != engine.Canceled {
		return answer, explainFull(err)
	}
	return p.explainCancel(ctx, c, r, answer.At, time.Since(start))
}

// explainCancel tells statement_timeout from a cancellation. They differ only in their message,
// which may be in any language.
func (*Engine) explainCancel(ctx context.Context, c engine.Conn, r engine.Request, at int, waited time.Duration) (engine.Answer, error) {
	if r.Owner == engine.Transaction && !r.Joined { // it may have failed, and will be rolled back
		if _, err := c.Exec(ctx, "ROLLBACK AND CHAIN"); err != nil {
			return engine.Answer{}, err
		}
	}
	var limit time.Duration
	err := c.Row(ctx, "SELECT setting::bigint FROM pg_settings WHERE name = 'statement_timeout'", &limit)
	return engine.Interrupted(at, waited, limit*time.Millisecond, "statement_timeout"), err
}

func (p *Engine) lockTransaction(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	witnessed := len(r.Locks) == 2 && r.Locks[1].IsWitness() // which is always free
	if len(r.Locks) > 1 && !witnessed || r.NoParameters && r.Announce {
		return p.lockMany(ctx, c, r)
	}
	mayWait := r.Wait != 0 && !r.Locks[0].NoWait
	answer, err := p.lockOne(ctx, c, r, mayWait && !r.Joined)
	if err != nil || answer.Code != engine.TimedOut || !mayWait || !r.Joined {
		return answer, err
	}
	return p.lockMany(ctx, c, r)
}

func (p *Engine) lockOne(ctx context.Context, c engine.Conn, r engine.Request, wait bool) (engine.Answer, error) {
	timeout := ""
	if wait {
		timeout = strconv.FormatInt(max(engine.Milliseconds(r.Wait), 0), 10) // 0 is for ever
	}
	l := r.Locks[0]
	query, args := pgLockOneIn[p.Effective(l.Mode)], []any{Key(l.Key), timeout, r.AllowStale}
	if r.Announce {
		query = strings.Replace(query, " OFFSET 0", ", "+pgSetAnnounced("$4::text")+" OFFSET 0", 1)
		args = append(args, pgAnnouncements(append(lock.Keys(r.Locks[:1]), c.Shown.Names...)))
	}
	if len(r.Locks) > 1 {
		args = append(args, Key(r.Locks[1].Key))
		query = strings.Replace(query, " OFFSET 0", fmt.Sprintf(", pg_advisory_xact_lock($%d::bigint) OFFSET 0", len(args)), 1)
	}
	if r.NoParameters { // none is the user's text
		query, args = strings.NewReplacer("$1::bigint", fmt.Sprintf("'%d'::bigint", args[0]), "$2", "'"+timeout+"'", "$3", strconv.FormatBool(r.AllowStale)).Replace(query), nil
	}
	code, err := c.Exec(ctx, query, args...)
	if err == nil {
		return pgAnswer(code)
	}
	return pgFailure(r, err)
}

// pgFailure is the answer for a lock statement that raised an error, and so aborted its transaction.
func pgFailure(r engine.Request, err error) (engine.Answer, error) {
	refusal, refused := map[string]engine.Code{"55P03": engine.TimedOut, pgQueryCanceled: engine.Canceled, "40P01": engine.Deadlock}[sqlState(err)]
	if refused && !r.Joined && r.Owner == engine.Transaction {
		return engine.Answer{Code: refusal}, nil
	}
	return engine.Answer{}, err
}

const pgQueryCanceled = "57014"

func (p *Engine) lockMany(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	code, err := c.Exec(ctx, pgAnnounce(c, r)+p.lockBlock(r, true)+pgSelectAnswer)
	if err != nil {
		return pgFailure(r, err)
	}
	return pgAnswer(code)
}

// lockBlock fills in pgLockMany. Unless its answer is local, that outlasts a commit.
func (p *Engine) lockBlock(r engine.Request, localAnswer bool) string {
	keys, shared, waits := p.arrays(r.Locks)
	owner := "_xact"
	if r.Owner == engine.Session {
		owner = ""
	}
	return fmt.Sprintf(pgLockMany, keys, shared, waits, engine.Milliseconds(r.Wait), r.AllowStale, owner, len(r.Locks), localAnswer)
}

// arrays spells the elements of three array literals: the keys, which are shared, and which may wait.
func (p *Engine) arrays(locks []lock.Lock) (keys, shared, waits string) {
	var all [3][]string
	for _, l := range locks {
		all[0] = append(all[0], strconv.FormatInt(Key(l.Key), 10))
		all[1] = append(all[1], strconv.FormatBool(p.Effective(l.Mode) == lock.Shared)[:1])
		all[2] = append(all[2], strconv.FormatBool(!l.NoWait)[:1])
	}
	return strings.Join(all[0], ","), strings.Join(all[1], ","), strings.Join(all[2], ",")
}

func pgAnswer(code int64) (engine.Answer, error) {
	at := int(code / pgAnswers)
	switch code % pgAnswers {
	case pgGranted:
		return engine.Answer{Code: engine.Granted}, nil
	case pgGrantedAfterWait:
		return engine.Answer{Code: engine.GrantedAfterWait}, nil
	case pgTimedOut:
		return engine.Answer{Code: engine.TimedOut, At: at}, nil
	case pgCanceled:
		return engine.Answer{Code: engine.Canceled, At: at}, nil
	case pgDeadlock:
		return engine.Answer{Code: engine.Deadlock, At: at}, nil
	case pgStale:
		return engine.Answer{Code: engine.Invalid, Cause: fmt.Errorf("%w: at repeatable read and serializable, PostgreSQL fixes the snapshot at a transaction's first statement; "+
			"have WithAppLocks begin the transaction and take all its names, or use Isolation(sql.LevelReadCommitted) or AllowStaleSnapshot()", lock.ErrStaleSnapshot)}, nil
	case pgStandby:
		return engine.OnReplica, nil
	default:
		return engine.Answer{}, engine.ErrNoCode
	}
}

// pgLocksOn selects the rows of pg_locks, as l, for an advisory key.
func pgLocksOn(key int64) string {
	return fmt.Sprintf("l.locktype = 'advisory' AND l.classid = '%d' AND l.objid = '%d' AND l.objsubid = 1", uint32(key>>32), uint32(key))
}

func pgOwnLocks(key int64) string {
	return "pg_locks l WHERE " + pgLocksOn(key) + " AND l.granted AND l.pid = pg_backend_pid()"
}

func (*Engine) Held(ctx context.Context, c engine.Conn, granted lock.Lock) (lock.Mode, error) {
	rows, err := c.Exec(ctx, "SELECT FROM generate_series(1, (SELECT max(CASE l.mode WHEN 'ExclusiveLock' THEN 2 ELSE 1 END) FROM "+pgOwnLocks(Key(granted.Key))+"))")
	return [...]lock.Mode{lock.NoLock, lock.Shared, lock.Exclusive}[rows], err
}
