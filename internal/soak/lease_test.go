package soak_test

import (
	"errors"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
)

const (
	// leaseHeartbeat keeps a lease shorter than the workers' timeout, so that a waiter outlasts a dead holder.
	leaseHeartbeat = 300 * time.Millisecond
	leaseTerm      = 5 * leaseHeartbeat
)

// outlastLease returns when a lease has expired. It revokes that of a holder that could renew it.
func (s strike) outlastLease(lease applock.LockInfo, frozen bool) {
	if !frozen {
		if err := applock.Terminate(s.admin, lease); !errors.Is(err, applock.ErrNotHeld) {
			require.NoError(s.t, err)
		}
	}
	require.NoError(s.t, eventually(func() error {
		leases, err := applock.Inspect(s.admin, lease.Resource)
		if slices.ContainsFunc(leases, func(l applock.LockInfo) bool { return l.Token == lease.Token }) {
			return errors.New("the lease still stands")
		}
		return err
	}))
}
