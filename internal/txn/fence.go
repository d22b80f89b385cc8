package txn

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/session"
)

var errCompanionGone = fmt.Errorf("%w: the transaction was rolled back while Fence ran", lock.ErrNotHeld)

// Fence ties the caller's transaction to the session locks of the attempt's context. If one is
// lost, it rolls the transaction back.
func Fence(a *acquire.Attempt) error {
	t, joinErr := Join(a)
	locks, err := session.FenceOf(a.Ctx)
	if err == nil {
		if err = joinErr; err == nil {
			// What the transaction reads does not depend on the companions' last holder.
			a.Locks, a.AllowStale = locks.Companions(), true
			err = t.Acquire(a)
		}
		stillHas := func(companion lock.Key) error {
			if err != nil {
				return err
			}
			mode, err := a.Engine.(engine.Server).Held(a.Ctx, t.Conn(a), engine.Transaction, companion)
			if err == nil && mode == lock.NoLock {
				err = errCompanionGone
			}
			return cmp.Or(lock.Canceled(a.Ctx), gormx.CheckTx(a.Joined), err)
		}
		// A loss explains any other failure: it ends the context, and a successor holds up the companion.
		if unconfirmed := locks.Confirm(a, stillHas); err == nil || errors.Is(unconfirmed, lock.ErrLockLost) {
			err = unconfirmed
		}
	}
	if joinErr == nil && errors.Is(err, lock.ErrLockLost) {
		t.Abort(err)
	}
	return err
}
