package txn

import (
	"errors"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/session"
)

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
		// A loss explains any other failure: it ends the context, and a successor holds up the companion.
		if unconfirmed := locks.Confirm(a, err == nil); err == nil || errors.Is(unconfirmed, lock.ErrLockLost) {
			err = unconfirmed
		}
	}
	if joinErr == nil && errors.Is(err, lock.ErrLockLost) {
		t.Abort(err)
	}
	return err
}
