package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/session"
	"github.com/gorm-applock/applock/internal/txn"
)

// Fence ties the transaction tx to the session locks of its context, which must come from
// [WithSessionLock], [Lead] or a [Handle]. After it returns nil, nobody else is given one of those
// session locks until tx has ended, even if the lock is lost meanwhile. Call it first in tx.
//
// If a lock is already lost, it rolls tx back and returns [ErrLockLost]. If the context has no
// session lock, it returns [ErrNotHeld].
//
// Only successors that take the name as a session lock, with a release of applock that has Fence,
// wait for tx. On MySQL the fenced transactions of one lock run one at a time.
func Fence(tx *gorm.DB) error {
	c, err := newCall(tx, nil, nil)
	switch {
	case err != nil:
		return err
	case !engine.Is[engine.Server](c.Engine):
		return session.ErrUnsupported
	case tx.DryRun:
		return nil
	case c.Joined == nil:
		return fmt.Errorf("%w: Fence needs one; call it inside db.Transaction or WithAppLock", ErrNoTransaction)
	}
	return txn.Fence(c.Attempt)
}

// Fence ties the open transaction to the session locks of its context. See [Fence].
func (db *DB) Fence() error { return Fence(db.gormDB) }
