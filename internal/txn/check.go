package txn

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/session"
)

var errNoExclusion = fmt.Errorf("%w: two connections were granted the same exclusive lock, so this server or proxy excludes nobody", lock.ErrUnsupported)

// Probe returns an attempt, with a's route and principal, for a name that nobody else wants. It does
// not wait, and no observer hears of it.
func Probe(a *acquire.Attempt) *acquire.Attempt {
	r := acquire.Request{Options: a.Options, Locks: []lock.Lock{{Key: lock.Key{Name: "applock:check:" + rand.Text(), Principal: a.Principal}}}}
	r.Observers, r.Intercepts, r.Strict, r.Timeout, r.Retries, r.Semaphore = nil, nil, false, 0, 0, acquire.Semaphore{}
	return a.For(r).Restarted()
}

// CheckSession takes the attempt's lock as a session lock, where there can be one, and sees another
// connection refused it.
func CheckSession(sessions *session.Locker, a *acquire.Attempt) error {
	if session.Check(a.Route) != nil || a.Traits.OneLock || a.DB.Stats().MaxOpenConnections == 1 || !a.HasSpareConnection() {
		return nil
	}
	r := a.Request
	r.Owner = engine.Session
	return sessions.Run(a.For(r), func(context.Context) error {
		if !a.HasSpareConnection() {
			return nil
		}
		return checkRefused(a)
	})
}

// Check takes the attempt's lock, which nobody else wants, and sees a second connection refused it.
func Check(a *acquire.Attempt, db *gorm.DB) error {
	_, err := Run(a, db, Enter, func(*gorm.DB, []lock.Lock) error {
		// A second connection may be to another in-memory database, or to a node that refuses only at commit.
		if a.Traits.OneLock || a.Engine.Leases() != nil || !a.HasSpareConnection() {
			return nil
		}
		return checkRefused(a)
	})
	if a.Traits.OneLock && errors.Is(err, lock.ErrTimeout) { // another writer is no fault
		return nil
	}
	return err
}

func checkRefused(a *acquire.Attempt) error {
	ctx, cancel := context.WithTimeout(a.Ctx, lock.CleanupTimeout)
	defer cancel()
	conn, err := a.ConnectWithin(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	apart := a.Route
	apart.Source, apart.Joined = conn, nil // which skips the local queue
	rival, err := begin(a.Along(apart))
	if err == nil {
		rival.Rollback()
		return errNoExclusion
	} else if rival.Busy { // other timeouts say nothing about the name
		return nil
	}
	return err
}
