package applock

import (
	"context"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Terminate ends the database session of a holder or waiter that [Inspect] has listed. The server
// rolls its transaction back and frees all its locks, which may take a while longer. Session locks
// share connections, so several may end together.
//
// A pooled connection may have moved on to other work since it was listed. Terminate then leaves it
// alone and returns [ErrNotHeld]. It does the same if the server cannot tell, as on MySQL for a hold
// that is less than a second old: call Inspect again. A missing privilege is an error that names the grant.
//
// With [LockTable] it revokes one lease. The holder stops at its next heartbeat, and the name is free when
// the lease would have expired, in case the holder does not hear of it.
//
// An entry with Local set, or a db that is a transaction, is [ErrInvalid]. SQLite without LockTable is [ErrUnsupported].
//
// No server can check a session and end it in one step, so a holder that finishes at that very
// moment can lose its next transaction.
func Terminate(db *gorm.DB, holder LockInfo) error {
	c, err := newCall(db, nil, nil, callKind{})
	if err != nil {
		return err
	}
	server, err := c.Engine.Sessions()
	isLease := c.Engine.Leases() != nil && (holder.SessionID == 0 || err != nil)
	switch {
	case err != nil && !isLease:
		return err
	case holder.Key == "" || holder.Token == "":
		return fmt.Errorf("%w: Terminate needs an entry from Inspect that is not Local", ErrInvalid)
	case holder.SessionID <= 0 && !isLease:
		return fmt.Errorf("%w: the lock belongs to a prepared or distributed transaction that has no session; commit that or roll it back", ErrUnsupported)
	case c.Joined != nil:
		return fmt.Errorf("%w: Terminate cannot run in a transaction", ErrInvalid)
	case db.DryRun:
		return nil
	}
	ctx, cancel := context.WithTimeout(c.Ctx, lock.CleanupTimeout)
	defer cancel()
	listed := engine.SessionInfo{ID: holder.SessionID, Name: holder.Resource, Key: holder.Key, Token: holder.Token, Granted: holder.Granted}
	if isLease {
		return c.revoke(ctx, listed)
	}
	ended, err := server.Terminate(ctx, c.On(c.Source), listed)
	if err != nil {
		return fmt.Errorf("applock: terminate session %d: %w", holder.SessionID, err)
	} else if !ended {
		return fmt.Errorf("%w: session %d has ended, or may have moved on, since it was listed with %.200q", ErrNotHeld, holder.SessionID, holder.Resource)
	}
	return nil
}

func (c call) revoke(ctx context.Context, listed engine.SessionInfo) error {
	var revoked bool
	err := c.onConnection(ctx, func(conn engine.Conn) (err error) {
		revoked, err = c.Engine.Leases().Revoke(ctx, conn, listed)
		return err
	})
	if err != nil {
		return fmt.Errorf("applock: revoke the lease on %.200q: %w", listed.Name, err)
	} else if !revoked {
		return fmt.Errorf("%w: the lease on %.200q has ended since it was listed", ErrNotHeld, listed.Name)
	}
	return nil
}

// Terminate ends the session of a holder or waiter. See [Terminate].
func (db *DB) Terminate(holder LockInfo) error { return Terminate(db.gormDB, holder) }
