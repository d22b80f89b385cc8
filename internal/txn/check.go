package txn

import (
	"context"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

var errNoExclusion = fmt.Errorf("%w: two connections were granted the same exclusive lock, so this server or proxy excludes nobody", lock.ErrUnsupported)

// Check takes the attempt's lock, which nobody else wants, and sees a second connection refused it.
func Check(a *acquire.Attempt, db *gorm.DB) error {
	_, err := Run(a, db, Enter, func(*gorm.DB, []lock.Lock) error {
		if a.Traits.OneLock || !a.HasSpareConnection() { // a second connection may be to another in-memory database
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
