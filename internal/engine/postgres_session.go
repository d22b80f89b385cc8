package engine

import (
	"context"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// A connection with session locks keeps a transaction open. It has no snapshot and no id, so it
// holds up nothing, but it makes a pooler such as PgBouncer keep the session for this client alone.
// All statements here answer with a row count: one without parameters is sent whole and leaves no
// portal, and so no snapshot, open.

var _ SessionKeeper = (*postgres)(nil)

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

func (p *postgres) lockSession(ctx context.Context, c Conn, r Request) (Answer, error) {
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
		key, companion, granted := postgresKey(l.Key), postgresKey(l.Companion()), i*pgAnswers+pgGranted
		fmt.Fprintf(&tries, "CASE WHEN NOT pg_try_advisory_lock%s(%d) THEN NULL WHEN pg_try_advisory_lock(%d) THEN %d * pg_advisory_unlock(%[3]d)::int ",
			p.sharedSuffix(l), key, companion, granted)
		if p.Effective(l.Mode) == lock.Shared { // another sharer may be passing the companion just now
			fmt.Fprintf(&tries, "WHEN NOT EXISTS (SELECT FROM %s AND l.mode = 'ShareLock') THEN %d ", pgHoldersOf(companion), granted)
		}
		fmt.Fprintf(&tries, "WHEN NOT %s THEN 0 END, ", p.unlock(l))
	}
	code, err := c.Exec(ctx, fmt.Sprintf("%sSELECT generate_series(1, coalesce(CASE WHEN pg_is_in_recovery() THEN %d END, %s%d))", begin+pgAnnounce(c, r), pgStandby, &tries, pgTimedOut))
	if err != nil {
		return Answer{}, err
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

func (p *postgres) waitForSession(ctx context.Context, c Conn, r Request, begin string) (Answer, error) {
	l, companion := r.Locks[0], lock.Lock{Key: r.Locks[0].Companion()}
	step := Request{Locks: []lock.Lock{l, companion}, Owner: Session}
	start, length, lastHolders := time.Now(), pgFirstWait, int64(-1)
	for {
		left := r.Wait - time.Since(start)
		last := r.Wait != lock.Forever && left <= length
		if step.Wait = length; last {
			step.Wait = max(left, 0)
		}
		mark := fmt.Sprintf(pgWaitMark, start.UnixMicro(), time.Since(start).Microseconds())
		code, err := c.Exec(ctx, mark+begin+pgAnnounce(c, r)+p.lockBlock(step, true)+"SELECT "+p.unlock(companion)+" WHERE "+pgLastAnswer+" IN (1, 2); "+pgSelectAnswer)
		if err != nil {
			return Answer{}, err
		}
		answer, err := pgAnswer(code)
		if answer.At = 0; err != nil || answer.Granted() {
			answer.Taken = r.Locks
			return answer, err
		}
		// A session lock outlasts the refusal of the next, and can be granted just as its wait fails.
		holders, err := c.Exec(ctx, fmt.Sprintf("SELECT %s FROM %s; SELECT %s FROM %s; SELECT generate_series(1, abs(sum(hashtext(l.virtualtransaction))) %% 61) FROM %s",
			p.unlock(l), pgOwnLocks(postgresKey(l.Key)), p.unlock(companion), pgOwnLocks(postgresKey(companion.Key)), pgHoldersOf(postgresKey(l.Key))))
		if err != nil || last || answer.Code != TimedOut {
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

func (p *postgres) sharedSuffix(l lock.Lock) string {
	if p.Effective(l.Mode) == lock.Shared {
		return "_shared"
	}
	return ""
}

func (p *postgres) unlock(l lock.Lock) string {
	return fmt.Sprintf("pg_advisory_unlock%s(%d)", p.sharedSuffix(l), postgresKey(l.Key))
}

func (p *postgres) ReleaseSession(ctx context.Context, c Conn, l lock.Lock) (bool, error) {
	c.Shown.withdraw(l.Key)
	released, err := c.Exec(ctx, pgAnnounce(c, Request{})+"SELECT WHERE "+p.unlock(l))
	return released == 1, err
}

// CheckSession looks for a waiter because CREATE INDEX CONCURRENTLY waits for the end of every
// transaction that it has seen with a snapshot, however briefly.
func (p *postgres) CheckSession(ctx context.Context, c Conn, key lock.Key, heartbeat time.Duration) (bool, error) {
	const awaited = 2
	rows, err := c.Exec(ctx, pgAnnounce(c, Request{})+"SELECT generate_series(1, 1 + EXISTS (SELECT FROM pg_locks w WHERE w.virtualxid = l.virtualtransaction AND NOT w.granted)::int) FROM "+
		pgOwnLocks(postgresKey(key)))
	if err == nil && rows == awaited {
		err = p.RestartSession(ctx, c, heartbeat)
	}
	return rows > 0, err
}

func (*postgres) CheckFence(ctx context.Context, c Conn, key lock.Key) (held, fenced bool, err error) {
	return fenceAnswer(c.Exec(ctx, fmt.Sprintf("SELECT generate_series(1, bool_or(%s AND l.pid = pg_backend_pid())::int * (1 + bool_or(%s)::int)) FROM pg_locks l WHERE %s",
		pgLocksOn(postgresKey(key)), pgLocksOn(postgresKey(key.Companion())), pgGrantedHere)))
}

func (*postgres) RestartSession(ctx context.Context, c Conn, heartbeat time.Duration) error {
	_, err := c.Exec(ctx, pgRestartSession+pgSessionLimits(heartbeat)+pgAnnounce(c, Request{}))
	return err
}

func (*postgres) EndSession(ctx context.Context, c Conn) error {
	_, err := c.Exec(ctx, "ROLLBACK")
	return err
}
