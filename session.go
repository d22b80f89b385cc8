package applock

import (
	"context"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/session"
	"github.com/gorm-applock/applock/internal/txn"
)

// WithSessionLock runs fn while it holds the lock on resource outside any transaction. It is
// for work that spans transactions, such as a nightly job.
//
// A [Heartbeat] checks the lock. If it is lost, ctx ends with the cause [ErrLockLost], and
// the call returns that error even if fn returns nil. fn's writes run on other connections:
// pass ctx to them, and call [Fence] in those that must not commit after a loss.
//
// Session locks share a few connections, so a lost connection ends several locks. They always
// leave one connection of the pool for other work. Requesting a name that ctx already holds fails
// at once with [ErrDeadlock]. With [LockTable] they are leases, which need no connection of their
// own; SQLite has session locks only then.
//
// Held locks usually take one connection, and up to four after waits or in a shared mode. Callers
// that wait take one each, up to four. Further waiters ask the server every 40 ms or so, and have
// no place in its queue. Requests on one connection run one at a time, so use [WithAppLock] for
// many short locks. To keep a lock apart from the others, give it a *gorm.DB with its own pool.
//
// On PostgreSQL, waiters are not served strictly in order: a waiting statement would hold up
// vacuum, so it starts again from time to time. A connection with session locks stays in a
// transaction, so that a pooler keeps it. That transaction has no snapshot, and is replaced at each
// heartbeat. A short idle_in_transaction_session_timeout is raised to three heartbeats on that
// connection, and transaction_timeout is off. It holds up PgBouncer's PAUSE.
func WithSessionLock(db *gorm.DB, resource string, fn func(ctx context.Context) error, opts ...Option) error {
	c, err := newSessionCall(db, resource, fn != nil, opts, callKind{})
	if err != nil {
		return err
	} else if db.DryRun {
		return fn(c.Ctx)
	}
	return c.plugin.sessions.Run(c.Attempt, fn)
}

var errSessionInContext = fmt.Errorf("%w: the context has a transaction, so a session lock would be released before the work under it commits; "+
	"use Run, take the session lock first, or pass applock.Detach(ctx)", ErrInvalid)

func newSessionCall(db *gorm.DB, resource string, hasFunc bool, opts []Option, kind callKind) (call, error) {
	kind.session = true
	c, err := newCall(db, []string{resource}, opts, kind)
	switch {
	case err != nil:
		return c, err
	case !hasFunc:
		return c, errNilFunc
	case c.hasAlso:
		return c, errAlso
	case txn.InContext(c.Attempt):
		return c, errSessionInContext
	}
	return c, session.Check(c.Route)
}
