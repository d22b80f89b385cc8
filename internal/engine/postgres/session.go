package postgres

import (
	"context"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// A connection with session locks keeps a transaction open, which makes a pooler such as PgBouncer
// keep the session for this client alone. So that it holds up nothing it has no snapshot and no id,
// reads no catalog, and is replaced at each heartbeat.
// All statements here answer with a row count: one without parameters is sent whole and leaves no
// portal, and so no snapshot, open.

func (p *Engine) Sessions() (engine.Sessions, error) { return p, nil }

const (
	pgBeginSession   = "BEGIN ISOLATION LEVEL READ COMMITTED; "
	pgRestartSession = "ROLLBACK AND CHAIN; SET TRANSACTION ISOLATION LEVEL READ COMMITTED; " + pgClaimSession
	// pgClaimSession lets a later statement see at no cost that it has reached the same transaction.
	pgClaimSession = "SET LOCAL applock.session = 'on'; "
)

// pgSessionLimits lifts the limit on the transaction's age. It keeps the limit on idling, which ends
// a frozen holder, but raises it to three heartbeats: a holder that is cut off notices within two.
func pgSessionLimits(heartbeat time.Duration) string {
	return fmt.Sprintf(`SELECT CASE WHEN current_setting('transaction_timeout', true) <> '0' THEN set_config('transaction_timeout', '0', true) END,
CASE WHEN current_setting('idle_in_transaction_session_timeout')::interval BETWEEN '1 ms' AND '%d ms' THEN set_config('idle_in_transaction_session_timeout', '%[1]d', true) END; `,
		min(3*(heartbeat.Milliseconds()+1), math.MaxInt32))
}

func (p *Engine) lockSession(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	begin := ""
	if !r.Joined {
		begin = pgBeginSession + pgClaimSession
	}
	if r.Heartbeat > 0 {
		begin += pgSessionLimits(r.Heartbeat)
	}
	if r.Wait != 0 && !r.Locks[0].NoWait {
		return p.waitForSession(ctx, c, r, begin)
	}
	var tries strings.Builder
	for i, l := range r.Locks {
		key, companion, granted := Key(l.Key), Key(l.Companion()), i*pgAnswers+pgGranted
		fmt.Fprintf(&tries, "CASE WHEN NOT pg_try_advisory_lock%s(%d) THEN NULL WHEN pg_try_advisory_lock(%d) THEN %d * pg_advisory_unlock(%[3]d)::int ",
			p.sharedSuffix(l), key, companion, granted)
		if p.Effective(l.Mode) == lock.Shared { // another sharer may be passing the companion just now
			fmt.Fprintf(&tries, "WHEN NOT EXISTS (SELECT FROM pg_locks l WHERE %s AND l.granted AND l.mode = 'ShareLock' AND l.database = (SELECT l.database FROM %s LIMIT 1)) THEN %d ",
				pgLocksOn(companion), pgOwnLocks(key), granted)
		}
		fmt.Fprintf(&tries, "WHEN NOT %s THEN 0 END, ", p.unlock(l))
	}
	code, err := c.Exec(ctx, fmt.Sprintf("%sSELECT generate_series(1, coalesce(CASE WHEN %s THEN %d END, %s%d))", mark(c)+begin+pgAnnounce(c, r), pgDemoted, pgStandby, &tries, pgTimedOut))
	if err != nil {
		return engine.Answer{}, err
	}
	answer, err := pgAnswer(code)
	if answer.Granted() {
		answer.Taken = r.Locks[code/pgAnswers:][:1]
	}
	return answer, err
}

// A waiting statement has a snapshot, which holds up vacuum and CREATE INDEX CONCURRENTLY, so a wait
// is a series of short transactions. Each loses the waiter its place in the server's queue, so they
// get longer whenever somebody else was served, until one outlasts the queue.
const (
	pgFirstWait = 200 * time.Millisecond
	// pgSecondWait is also the longest while an index is being built.
	pgSecondWait = 16 * pgFirstWait
)

// mark starts each statement. It tells Inspect which transactions are one wait or hold, and how many
// microseconds that has lasted. It is an empty statement, or pg_stat_statements would count it as part of BEGIN.
func mark(c engine.Conn) string {
	return fmt.Sprintf("/* applock wait %d %d */; ", c.Shown.ID, time.Since(c.Shown.Since).Microseconds())
}

func (p *Engine) waitForSession(ctx context.Context, c engine.Conn, r engine.Request, begin string) (engine.Answer, error) {
	l, companion := r.Locks[0], lock.Lock{Key: r.Locks[0].Companion()}
	step := engine.Request{Locks: []lock.Lock{l, companion}, Owner: engine.Session}
	start, length, lastHolders, indexing := time.Now(), pgFirstWait, int64(-1), false
	for {
		step.Wait = length
		if indexing {
			step.Wait = min(length, pgSecondWait)
		}
		left := r.Wait - time.Since(start)
		last := r.Wait != lock.Forever && left <= step.Wait
		if last {
			step.Wait = max(left, 0)
		}
		code, err := c.Exec(ctx, mark(c)+begin+pgAnnounce(c, r)+p.lockBlock(step, true)+"SELECT "+p.unlock(companion)+" WHERE "+pgLastAnswer+" IN (1, 2); "+pgSelectAnswer)
		if err != nil {
			return engine.Answer{}, err
		}
		answer, err := pgAnswer(code)
		answer.At = 0
		if err != nil || answer.Granted() {
			answer.Taken = r.Locks
			return answer, err
		}
		// A session lock outlasts the refusal of the next, and can be granted just as its wait fails.
		seen, err := c.Exec(ctx, fmt.Sprintf("SELECT %s FROM %s; SELECT %s FROM %s; "+pgSeeHolders,
			p.unlock(l), pgOwnLocks(Key(l.Key)), p.unlock(companion), pgOwnLocks(Key(companion.Key)), pgLocksOn(Key(l.Key))))
		if err != nil || last || answer.Code != engine.TimedOut {
			return answer, err
		}
		if lastHolders >= 0 && seen/2 != lastHolders {
			length = min(max(4*length, pgSecondWait), time.Hour)
		}
		lastHolders, indexing, begin = seen/2, seen%2 == 1, pgRestartSession+pgSessionLimits(r.Heartbeat)
	}
}

// pgSeeHolders answers twice a hash of a lock's holders, plus 1 if an index is being built.
const pgSeeHolders = `SELECT generate_series(1, 2 * (coalesce(sum(l.pid), 0) %% 251) + EXISTS (SELECT FROM pg_stat_progress_create_index WHERE datname = current_database())::int)
FROM pg_locks l WHERE %s AND l.granted AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())`

func (p *Engine) sharedSuffix(l lock.Lock) string {
	if p.Effective(l.Mode) == lock.Shared {
		return "_shared"
	}
	return ""
}

func (p *Engine) unlock(l lock.Lock) string {
	return fmt.Sprintf("pg_advisory_unlock%s(%d)", p.sharedSuffix(l), Key(l.Key))
}

func (p *Engine) ReleaseSession(ctx context.Context, c engine.Conn, l lock.Lock) (bool, error) {
	c.Shown.Withdraw(l.Key)
	released, err := c.Exec(ctx, mark(c)+pgAnnounce(c, engine.Request{})+"SELECT WHERE "+p.unlock(l))
	return released == 1, err
}

// CheckSession replaces the transaction, as CREATE INDEX CONCURRENTLY and pg_repack wait for its end.
func (*Engine) CheckSession(ctx context.Context, c engine.Conn, key lock.Key, heartbeat time.Duration) (bool, error) {
	held, _, err := engine.FenceAnswer(c.Exec(ctx, restart(c, heartbeat)+
		"SELECT generate_series(1, CASE WHEN "+pgDemoted+" THEN 3 ELSE EXISTS (SELECT FROM "+pgOwnLocks(Key(key))+")::int END)"))
	return held, err
}

// CheckFence does not read pg_locks, which copies every lock of the server. A session keeps its locks
// until it ends, so it is enough that the same one answers.
func (*Engine) CheckFence(ctx context.Context, c engine.Conn, _, witness lock.Key) (held, fenced bool, err error) {
	return engine.FenceAnswer(c.Exec(ctx, fmt.Sprintf("%sSELECT generate_series(1, CASE WHEN current_setting('applock.session', true) IS DISTINCT FROM 'on' THEN 0 "+
		"WHEN %s THEN 3 WHEN pg_try_advisory_lock(%d) THEN pg_advisory_unlock(%[3]d)::int ELSE 2 END)", mark(c), pgDemoted, Key(witness))))
}

func (*Engine) RestartSession(ctx context.Context, c engine.Conn, heartbeat time.Duration) error {
	_, err := c.Exec(ctx, restart(c, heartbeat))
	return err
}

func restart(c engine.Conn, heartbeat time.Duration) string {
	return mark(c) + pgRestartSession + pgSessionLimits(heartbeat) + pgAnnounce(c, engine.Request{})
}

// Renumber sends nothing, as the next statement's mark has the new ID.
func (*Engine) Renumber(context.Context, engine.Conn) error { return nil }

func (*Engine) EndSession(ctx context.Context, c engine.Conn) error {
	_, err := c.Exec(ctx, "ROLLBACK")
	return err
}
