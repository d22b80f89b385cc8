package applock

import (
	"context"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/session"
)

// WithSessionLock runs fn while a dedicated connection holds the lock on resource. It is
// for work that spans transactions, such as a nightly job.
//
// A [Heartbeat] checks the lock. If it is lost, ctx ends with the cause [ErrLockLost], and
// the call returns that error even if fn returns nil. The lock does not fence fn's writes,
// which run on other connections: pass ctx to them, and guard what must not happen twice.
//
// Holders are capped at one less than the pool's size, so that their work can get a
// connection. Requesting a name that ctx already holds fails at once with [ErrDeadlock].
// SQLite has no session locks.
func WithSessionLock(db *gorm.DB, resource string, fn func(ctx context.Context) error, opts ...Option) error {
	c, err := newCall(db, []string{resource}, opts)
	switch {
	case err != nil:
		return err
	case fn == nil:
		return errNilFunc
	case c.hasAlso:
		return errAlso
	}
	if err := session.Check(c.Route); err != nil {
		return err
	} else if db.DryRun {
		return fn(c.Ctx)
	}
	c.Owner = engine.Session
	return c.plugin.sessions.Run(c.Attempt, fn)
}
