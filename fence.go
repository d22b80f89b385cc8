package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/txn"
)

// Fence keeps a holder that has lost its session lock from committing while the next holder works.
// Call it first in the transaction tx, whose context must come from [WithSessionLock], [Lead] or a
// [Handle]. After it returns nil, nobody else gets a session lock of that context until tx has
// ended, even if the lock is lost meanwhile.
//
// If a lock is already lost, it rolls tx back and returns [ErrLockLost]. If the context has no
// session lock, it returns [ErrNotHeld].
//
// The next holder waits for tx only if it takes the name as a session lock, with a version of
// applock that has Fence. On MySQL, and with [LockTable], the fenced transactions of one lock run one at a time.
//
// Fence costs two round trips, and waits for its turn for at most the default [Timeout]. It locks
// name + ":%fence" in tx, for which the next holder waits; that name never changes, and is exempt
// from [StrictOrder]. An open fenced transaction therefore makes the name busy for
// [TryLockSession], also in [Shared] mode. A rollback to a savepoint from before Fence may undo it.
// If tx and the lock are in different databases, it returns [ErrUnsupported].
func Fence(tx *gorm.DB) error {
	c, err := newCall(tx, nil, nil, callKind{})
	if err == nil && c.Engine.Leases() == nil {
		_, err = c.Engine.Sessions()
	}
	switch {
	case err != nil:
		return err
	case tx.DryRun:
		return nil
	case c.Joined == nil:
		return fmt.Errorf("%w: Fence needs one; call it inside db.Transaction or WithAppLock", ErrNoTransaction)
	}
	return txn.Fence(c.Attempt)
}

// Fence makes the next holder of the context's session locks wait until the open transaction has
// ended, or returns [ErrLockLost]. See [Fence].
func (db *DB) Fence() error { return Fence(db.gormDB) }
