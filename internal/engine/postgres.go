package engine

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"

	"github.com/gorm-applock/applock/internal/lock"
)

type postgres struct{}

var _ Server = postgres{}

func (postgres) Needed(wanted, _ []lock.Lock) []lock.Lock { return wanted }

func (postgres) Savepoints() Savepoints { return Savepoints{"SAVEPOINT ", "ROLLBACK TO SAVEPOINT "} }

func (postgres) Effective(mode lock.Mode) lock.Mode {
	if mode == lock.Shared || mode == lock.IntentShared {
		return lock.Shared
	}
	return lock.Exclusive
}

// postgresKey is a lock's advisory key. The format never changes.
func postgresKey(key lock.Key) int64 {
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

// pgLockOne is the common case as one preparable statement. CASE fixes the order
// of evaluation, and OFFSET 0 has the old setting read first. A failed wait aborts
// the transaction.
const pgLockOne = `SELECT generate_series(1, CASE
	WHEN NOT $3::boolean AND ` + pgSnapshotIsFixed + ` THEN 6
	WHEN pg_is_in_recovery() THEN 7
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
	IF pg_is_in_recovery() OR (NOT %[5]t AND ` + pgSnapshotIsFixed + `) THEN
		answer := 6 + pg_is_in_recovery()::int;
	ELSE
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
	PERFORM set_config('applock.answer', coalesce(answer, 1)::text, true);
END $$; SELECT generate_series(1, current_setting('applock.answer')::int)`

func (p postgres) Acquire(ctx context.Context, c Conn, r Request) (Answer, error) {
	if r.Owner == Session {
		return p.lockSession(ctx, c, r)
	}
	if len(r.Locks) > 1 {
		return p.lockMany(ctx, c, r)
	}
	mayWait := r.Wait != 0 && !r.Locks[0].NoWait
	answer, err := p.lockOne(ctx, c, r, mayWait && !r.Joined)
	if err != nil || answer.Code != TimedOut || !mayWait || !r.Joined {
		return answer, err
	}
	return p.lockMany(ctx, c, r)
}

func (p postgres) lockOne(ctx context.Context, c Conn, r Request, wait bool) (Answer, error) {
	timeout := ""
	if wait {
		timeout = strconv.FormatInt(max(milliseconds(r.Wait), 0), 10) // 0 is for ever
	}
	l := r.Locks[0]
	code, err := c.Exec(ctx, pgLockOneIn[p.Effective(l.Mode)], postgresKey(l.Key), timeout, r.AllowStale)
	if err == nil {
		return pgAnswer(code)
	}
	refusal, refused := map[string]Code{"55P03": TimedOut, "57014": Canceled, "40P01": Deadlock}[sqlState(err)]
	if refused && !r.Joined {
		return Answer{Code: refusal}, nil
	}
	return Answer{}, err
}

func (p postgres) lockMany(ctx context.Context, c Conn, r Request) (Answer, error) {
	var keys, shared, waits []string
	for _, l := range r.Locks {
		keys = append(keys, strconv.FormatInt(postgresKey(l.Key), 10))
		shared = append(shared, strconv.FormatBool(p.Effective(l.Mode) == lock.Shared)[:1])
		waits = append(waits, strconv.FormatBool(!l.NoWait)[:1])
	}
	owner, begin := "_xact", ""
	if r.Owner == Session {
		owner, begin = "", pgBeginSession
	}
	code, err := c.Exec(ctx, begin+fmt.Sprintf(pgLockMany,
		strings.Join(keys, ","), strings.Join(shared, ","), strings.Join(waits, ","), milliseconds(r.Wait), r.AllowStale, owner, len(keys)))
	if err != nil {
		return Answer{}, err
	}
	return pgAnswer(code)
}

func pgAnswer(code int64) (Answer, error) {
	at := int(code / pgAnswers)
	switch code % pgAnswers {
	case pgGranted:
		return Answer{Code: Granted}, nil
	case pgGrantedAfterWait:
		return Answer{Code: GrantedAfterWait}, nil
	case pgTimedOut:
		return Answer{Code: TimedOut, At: at}, nil
	case pgCanceled:
		return Answer{Code: Canceled, At: at}, nil
	case pgDeadlock:
		return Answer{Code: Deadlock, At: at}, nil
	case pgStale:
		return Answer{Code: Invalid, Cause: fmt.Errorf("%w: at repeatable read and serializable, PostgreSQL fixes the snapshot before the wait; "+
			"use Isolation(sql.LevelReadCommitted) or AllowStaleSnapshot()", lock.ErrStaleSnapshot)}, nil
	case pgStandby:
		return onReplica, nil
	default:
		return Answer{}, errNoCode
	}
}

// pgLocksOn selects the rows of pg_locks, as l, for an advisory key.
func pgLocksOn(key int64) string {
	return fmt.Sprintf("l.locktype = 'advisory' AND l.classid = '%d' AND l.objid = '%d' AND l.objsubid = 1", uint32(key>>32), uint32(key))
}

func pgOwnLocks(key int64) string {
	return "pg_locks l WHERE " + pgLocksOn(key) + " AND l.granted AND l.pid = pg_backend_pid()"
}

// Held answers with a row count, as a statement without parameters is sent whole
// and leaves no portal, and so no snapshot, open under a session lock.
func (postgres) Held(ctx context.Context, c Conn, _ Owner, key lock.Key) (lock.Mode, error) {
	rows, err := c.Exec(ctx, "SELECT FROM generate_series(1, (SELECT max(CASE l.mode WHEN 'ExclusiveLock' THEN 2 ELSE 1 END) FROM "+pgOwnLocks(postgresKey(key))+"))")
	return [...]lock.Mode{lock.NoLock, lock.Shared, lock.Exclusive}[rows], err
}
