package txn

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gorm-applock/applock/internal/acquire"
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
		err = t.fence(a, locks, joinErr)
	}
	if joinErr == nil && errors.Is(err, lock.ErrLockLost) {
		t.Abort(err)
	}
	return err
}

// fence takes the companions, unless err says why the transaction cannot, and has the locks confirmed.
func (t *Transaction) fence(a *acquire.Attempt, locks session.Fence, err error) error {
	// Another transaction may hold a companion on the lock's server, so only a name of its own shows that this one is there.
	var witness lock.Key
	if err == nil {
		fresh := lock.NewWitness(a.Principal)
		t.witness.CompareAndSwap(nil, &fresh)
		witness = *t.witness.Load()
		r := a.Request
		r.Witness = []lock.Lock{{Key: witness}}
		r.Locks, r.AllowStale = locks.Companions(), true // what the transaction reads does not depend on their last holder
		_, err = t.Acquire(a.For(r))
	}
	if err == nil {
		err = locks.ConfirmLeases(a, t.Conn(a))
	}
	stillHas := func() error {
		if err != nil {
			return err
		}
		mode, err := a.Engine.Held(a.Ctx, t.Conn(a), lock.Lock{Key: witness})
		if err == nil && mode == lock.NoLock {
			err = errCompanionGone
		}
		return cmp.Or(lock.Canceled(a.Ctx), gormx.CheckTx(a.Joined), err)
	}
	// A loss explains any other failure: it ends the context, and the next holder may have locked the companion.
	unconfirmed := locks.Confirm(a, witness, stillHas)
	unconfirmed = cmp.Or(locks.Lost(), unconfirmed)
	if err == nil || errors.Is(unconfirmed, lock.ErrLockLost) {
		return unconfirmed
	}
	return err
}
