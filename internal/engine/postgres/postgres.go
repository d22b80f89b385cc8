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

// pgTryOne goes with BEGIN, so it is planned each time, and asks no more than a free key on a plain
// primary needs. It has a row if the key is granted.
const pgTryOne = `SELECT WHERE CASE WHEN ` + pgMayBeDemoted + `%s THEN false ELSE pg_try_advisory_xact_lock%s('%d'::bigint) END`

// pgLockMany takes any number of keys in order under one deadline. Its inner block
// is a subtransaction, so a refusal frees the keys before it and leaves the
// transaction usable. It adds 8 times the index of the refused key to its answer.
// Each expression that a block runs is planned anew, so few are on the way to a free key.
//
// A block takes no parameters, and each text of one is an entry of pg_stat_statements. So the request
// comes in a setting, as an array: the wait in milliseconds, and for each key itself and its flags.
const pgLockMany = `DO $$
DECLARE request bigint[] := current_setting('applock.answer'); answer int; at int; before text; left_ms bigint;
BEGIN
	IF ` + pgMayBeDemoted + ` OR (NOT {stale} AND ` + pgSnapshotIsFixed + `) THEN
		answer := CASE WHEN ` + pgDemoted + ` THEN 7 WHEN NOT {stale} AND ` + pgSnapshotIsFixed + ` THEN 6 END;
	END IF;
	IF answer IS NULL THEN
		BEGIN
			FOR i IN 2..cardinality(request) BY 2 LOOP
				CONTINUE WHEN CASE WHEN request[i + 1] & 1 = 1 THEN pg_try_advisory{owner}_lock_shared(request[i]) ELSE pg_try_advisory{owner}_lock(request[i]) END;
				at := i / 2 - 1;
				before := current_setting('lock_timeout');
				left_ms := ceil(request[1] - 1000 * extract(epoch FROM clock_timestamp() - statement_timestamp()));
				IF request[i + 1] & 2 = 2 OR (request[1] >= 0 AND left_ms <= 0) THEN RAISE lock_not_available; END IF;
				PERFORM set_config('lock_timeout', greatest(left_ms, 0)::text, true);
				IF request[i + 1] & 1 = 1 THEN PERFORM pg_advisory{owner}_lock_shared(request[i]); ELSE PERFORM pg_advisory{owner}_lock(request[i]); END IF;
				PERFORM set_config('lock_timeout', before, true);
				answer := 2;
			END LOOP;
		EXCEPTION
			WHEN lock_not_available THEN answer := 8 * coalesce(at, 0) + 3;
			WHEN query_canceled THEN answer := 8 * coalesce(at, 0) + 4;
			WHEN deadlock_detected THEN answer := 8 * coalesce(at, 0) + 5;
		END;
	END IF;
	before := set_config('applock.answer', coalesce(answer, 1)::text, {local});
END $$; `

// The flags of a key in the request.
const (
	pgShared = 1 << iota
	pgNoWait
)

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
	if r.NoParameters && !witnessed {
		if answer, err := p.tryOne(ctx, c, r); err != nil || answer.Code != engine.TimedOut {
			return answer, err
		}
	}
	mayWait := r.Wait != 0 && !r.Locks[0].NoWait
	answer, err := p.lockOne(ctx, c, r, mayWait && !r.Joined)
	if err != nil || answer.Code != engine.TimedOut || !mayWait || !r.Joined {
		return answer, err
	}
	return p.lockMany(ctx, c, r)
}

// tryOne answers TimedOut if lockOne must decide.
func (p *Engine) tryOne(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	stale := " OR " + pgSnapshotIsFixed
	if r.AllowStale {
		stale = ""
	}
	granted, err := c.Exec(ctx, fmt.Sprintf(pgTryOne, stale, p.sharedSuffix(r.Locks[0]), Key(r.Locks[0].Key)))
	switch {
	case err != nil:
		return pgFailure(r, err)
	case granted == 1:
		return engine.Answer{Code: engine.Granted}, nil
	default:
		return engine.Answer{Code: engine.TimedOut}, nil
	}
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

// lockBlock is the request and pgLockMany. Unless its answer is local, that outlasts a commit.
func (p *Engine) lockBlock(r engine.Request, localAnswer bool) string {
	request := strconv.AppendInt(nil, engine.Milliseconds(r.Wait), 10)
	for _, l := range r.Locks {
		flags := 0
		if p.Effective(l.Mode) == lock.Shared {
			flags |= pgShared
		}
		if l.NoWait {
			flags |= pgNoWait
		}
		request = fmt.Appendf(request, ",%d,%d", Key(l.Key), flags)
	}
	owner := "_xact"
	if r.Owner == engine.Session {
		owner = ""
	}
	block := strings.ReplaceAll(pgLockMany, "{owner}", owner)
	block = strings.ReplaceAll(block, "{stale}", strconv.FormatBool(r.AllowStale))
	block = strings.ReplaceAll(block, "{local}", strconv.FormatBool(localAnswer))
	return "SELECT WHERE set_config('applock.answer', '{" + string(request) + "}', true) IS NULL; " + block
}

// arrays spells the elements of two array literals: the keys, and which are shared.
func (p *Engine) arrays(locks []lock.Lock) (keys, shared string) {
	var all [2][]string
	for _, l := range locks {
		all[0] = append(all[0], strconv.FormatInt(Key(l.Key), 10))
		all[1] = append(all[1], strconv.FormatBool(p.Effective(l.Mode) == lock.Shared)[:1])
	}
	return strings.Join(all[0], ","), strings.Join(all[1], ",")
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
