package engine

import (
	"context"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Rows is what differs when locks are rows of a table.
type Rows interface {
	// Leases returns the keeper of session locks that need no connection, or nil.
	Leases() Leases
	// Explain adds the plugin's error to that of a statement or COMMIT which lost a lock to another node.
	Explain(error) error
}

// Leases implements [Rows].
func (Defaults) Leases() Leases { return nil }

// Explain implements [Rows].
func (Defaults) Explain(err error) error { return err }

// LeaseHeartbeats is how many heartbeats a lease lasts after it was taken or renewed.
const LeaseHeartbeats = 5

// Lease is one holder's session lock in the lock table.
type Lease struct {
	lock.Key
	// ID is random. Token is greater than that of each earlier lease on the name.
	ID, Token int64
	// Since is no later than the moment from which the database counts the lease's first term.
	Since time.Time
}

// Leases keeps session locks as rows. Except for Fence, c is a *sql.Conn outside a transaction,
// which a method closes if its state is in doubt.
type Leases interface {
	// Take leases the first of r.Locks that is free, for r.Heartbeat. It waits for transactions up to
	// r.Wait, and never for another lease. After an error, a Lease whose Since is set may have begun.
	Take(ctx context.Context, c Conn, r Request) (Lease, Answer, error)
	// Renew starts a new term for leases, waiting up to wait. It returns the IDs of those that it
	// renewed and of those that have ended. The others can be tried again.
	Renew(ctx context.Context, c Conn, leases []Lease, wait time.Duration) (renewed, ended []int64, err error)
	// Release ends a lease, and reports whether it still stood.
	Release(ctx context.Context, c Conn, l Lease) (bool, error)
	// Fence reports whether l has no successor, in a transaction that has locked its companion.
	Fence(ctx context.Context, c Conn, l Lease) (bool, error)
	// Revoke keeps a listed lease from being renewed, and reports whether it still stood.
	Revoke(ctx context.Context, c Conn, s SessionInfo) (bool, error)
	// Purge deletes the rows of names that are free, and were last locked at least olderThan ago.
	Purge(ctx context.Context, c Conn, olderThan time.Duration) (int64, error)
}

// Again says that a refused request should be made anew, in another transaction.
type Again uint8

// When to ask again.
const (
	// AtOnce follows a conflict that says nothing about whether the name is busy.
	AtOnce Again = iota + 1
	// Later is for a holder that the server cannot wait for.
	Later
)
