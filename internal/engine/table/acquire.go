package table

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Acquire writes the names' rows in the transaction. It is asked for a session lock only to keep the server's.
func (e *Engine) Acquire(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	if r.Owner == engine.Session {
		return e.Engine.Acquire(ctx, c, r)
	}
	acquire := e.lockRows
	if e.KeepServerLocks || e.Traits().OneLock {
		acquire = e.lockBoth
	}
	answer, err := acquire(ctx, c, r)
	if r.Joined { // which the failure may have ended
		return answer, e.explainFailure(err)
	}
	return e.orReadOnly(answer, err)
}

// orReadOnly makes a refusal of a read-only server's error, so that the request tries another connection.
func (e *Engine) orReadOnly(answer engine.Answer, err error) (engine.Answer, error) {
	err = e.explainFailure(err)
	if errors.Is(err, engine.ErrReadOnly) {
		return engine.Answer{Code: engine.Invalid, Cause: err}, nil
	}
	return answer, err
}

// request is one transaction's for rows.
type request struct {
	*statements
	engine.Request
	taken []lock.Lock
	// at is the index of the last name that was refused, and cause the server's words for that.
	at    int
	cause error
	// anyLeased says that a lease was in the way, and saved that the savepoint applock_rows is set.
	anyLeased, saved bool
	// evicted says that a lease was cleared away. Its holder committed without writing the name's row.
	evicted bool
}

func (e *Engine) lockRows(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	// A witness shows which server a transaction is on, and a row would show nothing.
	r.Locks = slices.DeleteFunc(slices.Clone(r.Locks), lock.Lock.IsWitness)
	if len(r.Locks) == 0 {
		return engine.Answer{Code: engine.Granted}, nil
	}
	q := &request{statements: e.on(c, r.Wait), Request: r}
	q.needsNewSnapshots, q.passes = !r.Unused && !r.AllowStale, r.Limit > 0
	before, err := q.readBefore(ctx)
	if err != nil {
		return engine.Answer{}, err
	}
	o, err := q.takeAll(ctx)
	if errors.Is(err, errRolledBack) && !r.Joined && r.Limit == 0 {
		return engine.Answer{Code: engine.TimedOut, At: q.at, Again: engine.Later}, nil
	} else if err != nil {
		return engine.Answer{}, err
	} else if o != written {
		return q.refusal(o), nil
	}
	if fresh, err := q.isFresh(ctx, before); err != nil || !fresh {
		return engine.Answer{Code: engine.TimedOut, Again: engine.AtOnce, Cause: errContended}, err
	}
	answer := engine.Answer{Code: engine.Granted, Read: before != nil}
	if q.waited {
		answer.Code = engine.GrantedAfterWait
	}
	if r.Limit > 0 {
		answer.Taken = q.taken
	}
	return answer, nil
}

var errContended = errors.New("other transactions kept committing first")

// pollInterval is how often an open transaction looks whether a lease has ended.
const pollInterval = 100 * time.Millisecond

// takeAll leaves an open transaction as it was unless all is written.
func (q *request) takeAll(ctx context.Context) (outcome, error) {
	for {
		o, err := q.take(ctx, 0, len(q.Locks))
		if err == nil && o == written && len(q.taken) == 0 {
			o = busy
		}
		if err != nil || !q.Joined {
			return o, err
		} else if err := q.endSavepoint(ctx, o); err != nil {
			return failed, err
		}
		// With SQLite's write lock the transaction would keep the lease from ending, and from being renewed.
		if o != leased || q.left() == 0 || q.Traits().OneLock {
			return o, nil
		}
		pause := pollInterval
		if left := q.left(); left != lock.Forever {
			pause = min(pause, left)
		}
		select {
		case <-ctx.Done():
			return canceled, nil
		case <-time.After(pause):
		}
		q.taken, q.waited = nil, true
	}
}

// take locks Locks[from:to], or as many of them as are free and wanted. It asks for many at once, and
// halves them to find one that is not free.
func (q *request) take(ctx context.Context, from, to int) (outcome, error) {
	for from < to && (q.Limit == 0 || len(q.taken) < q.Limit) {
		end := to
		if q.Limit > 0 {
			end = min(to, from+q.Limit-len(q.taken))
		}
		o, err := q.takeTogether(ctx, from, end)
		passed := q.Limit > 0 && (o == busy || o == leased)
		if err != nil || o != written && !passed {
			return o, err
		}
		from = end
	}
	return written, nil
}

func (q *request) takeTogether(ctx context.Context, from, to int) (o outcome, err error) {
	locks := q.Locks[from:to]
	if len(locks) == 1 {
		o, err = q.takeOne(ctx, locks[0])
	} else {
		o, err = q.upsert(ctx, q.statements, upsert{ids: each(lock.Keys(locks), ID)})
	}
	if o == written {
		q.taken = append(q.taken, locks...)
		return o, nil
	}
	q.at, q.cause = from, err
	// A deadlock that has ended a transaction which was open before is still the answer Deadlock.
	if !q.isRefusal(q.c, o) && o != deadlocked && (o != stale || q.Joined && err != nil) {
		if o == stale {
			err = lock.Wrap(lock.ErrStaleSnapshot, err)
		}
		return o, err
	} else if len(locks) == 1 || o != busy && o != leased {
		return o, nil
	} else if err := q.setSavepoint(ctx); err != nil {
		return failed, err
	}
	half := from + len(locks)/2
	if o, err := q.take(ctx, from, half); err != nil || o != written {
		return o, err
	}
	return q.take(ctx, half, to)
}

func (q *request) takeOne(ctx context.Context, l lock.Lock) (outcome, error) {
	mayWait := !l.NoWait
	o, err := q.write(ctx, upsert{ids: []string{ID(l.Key)}}, mayWait)
	if o != leased {
		return o, err
	}
	stands := false
	if q.keepsRowLocks && (q.Joined || q.Limit > 0) { // going on with a lock on the lease row would hold up its renewal
		if stands, err = q.leaseStands(ctx, l.Key); err != nil {
			return failed, err
		}
	}
	if !stands {
		o, err = q.write(ctx, upsert{ids: rowsOf(l.Key), evicts: true}, mayWait)
	}
	q.anyLeased, q.evicted = q.anyLeased || o == leased, q.evicted || o == written
	return o, err
}

// leaseStands reads on another connection if there is one, as the transaction may have an old snapshot.
func (q *request) leaseStands(ctx context.Context, key lock.Key) (bool, error) {
	c := q.c
	if conn := q.spare(ctx); conn != nil {
		defer func() { _ = conn.Close() }()
		c = engine.Conn{Pool: conn, Config: c.Config}
		standing, err := q.standing(ctx, c, []lock.Key{key})
		return len(standing) > 0, err
	}
	q.noteRead(c)
	standing, err := q.keys(ctx, c, selectStanding([]lock.Key{key}))
	return len(standing) > 0, err
}

func (q *request) setSavepoint(ctx context.Context) error {
	if !q.Joined || q.saved || q.keepsRowLocks || q.Traits().OneLock {
		return nil
	}
	q.saved = true
	_, err := q.run(ctx, "SAVEPOINT applock_rows")
	return err
}

func (q *request) endSavepoint(ctx context.Context, o outcome) error {
	if !q.saved {
		return nil
	}
	q.saved = false
	statement := "RELEASE SAVEPOINT applock_rows"
	if o != written {
		statement = "ROLLBACK TO SAVEPOINT applock_rows; " + statement
	}
	_, err := q.run(ctx, statement)
	return err
}

var (
	errLeased = errors.New("a session lock has the name")
	errStale  = fmt.Errorf("%w: the transaction's snapshot is older than the lock; have WithAppLocks begin the transaction and take all its names, "+
		"or use Isolation(sql.LevelReadCommitted)", lock.ErrStaleSnapshot)
)

// refusal has a transaction that has done nothing yet begin again after a conflict.
func (q *request) refusal(o outcome) engine.Answer {
	answer := engine.Answer{Code: engine.TimedOut, At: q.at}
	switch {
	case o == canceled:
		answer.Code, answer.Cause = engine.Canceled, q.cause
	case o == stale && (q.Joined || q.cause == nil):
		answer.Code, answer.Cause = engine.Invalid, lock.Wrap(errStale, q.cause)
	case o == deadlocked && q.Joined:
		answer.Code, answer.Cause = engine.Deadlock, q.cause
	case o == stale || o == deadlocked:
		answer.Again, answer.Cause = engine.AtOnce, errContended
	case o == leased || q.Limit > 0 && q.anyLeased:
		answer.Cause = errLeased
		if !q.Locks[q.at].NoWait || q.Traits().OneLock {
			answer.Again = engine.Later
		}
	}
	return answer
}

// lockBoth takes the server's locks, and then the rows.
func (e *Engine) lockBoth(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	start := time.Now()
	for {
		server, ask := engine.Answer{Code: engine.Granted}, r
		isHeld := func(l lock.Lock) bool { return r.Holds(l.Key) }
		if r.Limit == 0 {
			ask.Locks = e.Engine.Needed(r.Locks, slices.DeleteFunc(slices.Clone(r.Locks), isHeld))
		}
		if len(ask.Locks) > 0 || len(r.Locks) == 0 {
			var err error
			if server, err = e.Engine.Acquire(ctx, c, ask); err != nil || len(r.Locks) == 0 {
				return server, err
			} else if !server.Granted() {
				server.At = slices.Index(r.Locks, ask.Locks[server.At])
				return server, nil
			}
		}
		rows := r
		if server.Taken != nil {
			rows.Locks, ask.Locks = server.Taken, server.Taken
		}
		if r.Wait > 0 {
			rows.Wait = max(r.Wait-time.Since(start), 0)
		}
		answer, err := e.lockRows(ctx, c, rows)
		if err != nil {
			return answer, err
		}
		unwanted := slices.DeleteFunc(slices.Clone(ask.Locks), func(l lock.Lock) bool {
			return isHeld(l) || answer.Granted() && (r.Limit == 0 || slices.Contains(answer.Taken, l))
		})
		if len(unwanted) > 0 && e.Traits().LocksOutlive && !e.Engine.Reset(ctx, c, engine.Ended{Keys: func() []lock.Key { return lock.Keys(unwanted) }}) {
			return engine.Answer{}, errors.New("the server's locks could not be released")
		}
		if answer.Code == engine.Granted {
			answer.Code = server.Code
		}
		// A holder that has only the server's lock writes no row by which to judge the snapshot.
		answer.Warning, answer.AfterSnapshot = server.Warning, server.AfterSnapshot
		// The server would pick the same candidates again, though others may be free in the table.
		if answer.Code != engine.TimedOut || answer.Again == engine.AtOnce || server.Taken == nil || len(server.Taken) == len(r.Locks) {
			return answer, nil
		}
		r.Locks = slices.DeleteFunc(slices.Clone(r.Locks), func(l lock.Lock) bool { return slices.Contains(server.Taken, l) })
	}
}
