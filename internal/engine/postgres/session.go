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

// A connection with session locks keeps a transaction open. It has no snapshot and no id, so it
// holds up nothing, but it makes a pooler such as PgBouncer keep the session for this client alone.
// All statements here answer with a row count: one without parameters is sent whole and leaves no
// portal, and so no snapshot, open.

func (p *Engine) Sessions() (engine.Sessions, error) { return p, nil }

const (
	pgBeginSession   = "BEGIN ISOLATION LEVEL READ COMMITTED; "
	pgRestartSession = "ROLLBACK AND CHAIN; SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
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
		begin = pgBeginSession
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
			fmt.Fprintf(&tries, "WHEN NOT EXISTS (SELECT FROM %s AND l.mode = 'ShareLock') THEN %d ", pgHoldersOf(companion), granted)
		}
		fmt.Fprintf(&tries, "WHEN NOT %s THEN 0 END, ", p.unlock(l))
	}
	code, err := c.Exec(ctx, fmt.Sprintf("%sSELECT generate_series(1, coalesce(CASE WHEN pg_is_in_recovery() THEN %d END, %s%d))", begin+pgAnnounce(c, r), pgStandby, &tries, pgTimedOut))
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
// get longer whenever somebody else was served.
const (
	pgFirstWait   = 200 * time.Millisecond
	pgLongestWait = 16 * pgFirstWait
)

// pgWaitMark tells Inspect which transactions are one wait, and how many microseconds that has lasted.
const pgWaitMark = "/* applock wait %d %d */ "

func (p *Engine) waitForSession(ctx context.Context, c engine.Conn, r engine.Request, begin string) (engine.Answer, error) {
	l, companion := r.Locks[0], lock.Lock{Key: r.Locks[0].Companion()}
	step := engine.Request{Locks: []lock.Lock{l, companion}, Owner: engine.Session}
	start, length, lastHolders := time.Now(), pgFirstWait, int64(-1)
	for {
		left := r.Wait - time.Since(start)
		last := r.Wait != lock.Forever && left <= length
		step.Wait = length
		if last {
			step.Wait = max(left, 0)
		}
		mark := fmt.Sprintf(pgWaitMark, start.UnixMicro(), time.Since(start).Microseconds())
		code, err := c.Exec(ctx, mark+begin+pgAnnounce(c, r)+p.lockBlock(step, true)+"SELECT "+p.unlock(companion)+" WHERE "+pgLastAnswer+" IN (1, 2); "+pgSelectAnswer)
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
		holders, err := c.Exec(ctx, fmt.Sprintf("SELECT %s FROM %s; SELECT %s FROM %s; SELECT generate_series(1, abs(sum(hashtext(l.virtualtransaction))) %% 61) FROM %s",
			p.unlock(l), pgOwnLocks(Key(l.Key)), p.unlock(companion), pgOwnLocks(Key(companion.Key)), pgHoldersOf(Key(l.Key))))
		if err != nil || last || answer.Code != engine.TimedOut {
			return answer, err
		}
		if lastHolders >= 0 && holders != lastHolders {
			length = min(2*length, pgLongestWait)
		}
		lastHolders, begin = holders, pgRestartSession+pgSessionLimits(r.Heartbeat)
	}
}

const pgGrantedHere = "l.granted AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())"

func pgHoldersOf(key int64) string {
	return "pg_locks l WHERE " + pgLocksOn(key) + " AND " + pgGrantedHere
}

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
	released, err := c.Exec(ctx, pgAnnounce(c, engine.Request{})+"SELECT WHERE "+p.unlock(l))
	return released == 1, err
}

// CheckSession looks for a waiter because CREATE INDEX CONCURRENTLY waits for the end of every
// transaction that it has seen with a snapshot, however briefly.
func (p *Engine) CheckSession(ctx context.Context, c engine.Conn, key lock.Key, heartbeat time.Duration) (bool, error) {
	const awaited = 2
	rows, err := c.Exec(ctx, pgAnnounce(c, engine.Request{})+"SELECT generate_series(1, 1 + EXISTS (SELECT FROM pg_locks w WHERE w.virtualxid = l.virtualtransaction AND NOT w.granted)::int) FROM "+
		pgOwnLocks(Key(key)))
	if err == nil && rows == awaited {
		err = p.RestartSession(ctx, c, heartbeat)
	}
	return rows > 0, err
}

func (*Engine) CheckFence(ctx context.Context, c engine.Conn, key lock.Key) (held, fenced bool, err error) {
	return engine.FenceAnswer(c.Exec(ctx, fmt.Sprintf("SELECT generate_series(1, bool_or(%s AND l.pid = pg_backend_pid())::int * (1 + bool_or(%s)::int)) FROM pg_locks l WHERE %s",
		pgLocksOn(Key(key)), pgLocksOn(Key(key.Companion())), pgGrantedHere)))
}

func (*Engine) RestartSession(ctx context.Context, c engine.Conn, heartbeat time.Duration) error {
	_, err := c.Exec(ctx, pgRestartSession+pgSessionLimits(heartbeat)+pgAnnounce(c, engine.Request{}))
	return err
}

func (*Engine) EndSession(ctx context.Context, c engine.Conn) error {
	_, err := c.Exec(ctx, "ROLLBACK")
	return err
}
