package applock

import (
	"context"
	"fmt"

	"gorm.io/gorm"
)

// Lead elects one leader among the processes that call it with resource. It waits for the name as
// a session lock, and then runs fn. If the lock is lost, ctx ends with the cause [ErrLockLost]; Lead
// waits for fn to return, and then waits for the name again. Use [Fence] in fn's transactions.
//
// Lead returns fn's result when fn returns without a loss, and [ErrCanceled] when db's context ends
// while it is not the leader. While the database is unreachable or read-only it keeps trying, with
// pauses of up to a second and an [EventRetry] for each failure. An invalid or unsupported call, or
// a closed pool, is an error. [Timeout] and [Retry] have no effect; [Slots] elects that many leaders.
func Lead(db *gorm.DB, resource string, fn func(ctx context.Context) error, opts ...Option) error {
	c, err := newSessionCall(db, resource, fn != nil, opts, callKind{lead: true})
	switch {
	case err != nil:
		return err
	case c.mode != Exclusive:
		return fmt.Errorf("%w: a leader holds its name in Exclusive mode, not %s", ErrInvalid, c.mode)
	case db.DryRun:
		return fn(c.Ctx)
	}
	return c.plugin.sessions.Lead(c.Attempt, fn)
}

// Lead runs fn whenever this process is the one leader for resource. See [Lead].
func (db *DB) Lead(resource string, fn func(ctx context.Context) error, opts ...Option) error {
	return Lead(db.gormDB, resource, fn, opts...)
}
