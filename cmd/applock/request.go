package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

const retryPause = 100 * time.Millisecond

// request is the lock that run asks for.
type request struct {
	db   *gorm.DB
	name string
	opts []applock.Option
}

// check finds what the library refuses in the arguments. It sends nothing.
func (r request) check() error {
	held, err := applock.LockSession(r.db.Session(&gorm.Session{DryRun: true}), r.name, r.opts...)
	if errors.Is(err, applock.ErrTooManyLocks) {
		return usageError("-slots is too large: %w", err)
	} else if errors.Is(err, applock.ErrInvalid) {
		return exitError{exitUsage, err}
	} else if err != nil {
		return exitError{exitRunFailure, err}
	}
	return held.Release()
}

// await waits for the lock, also past the end of a connection or the server's limit on statements.
// It gives up if the server has only failed for connectTimeout.
func (r request) await(timeout time.Duration) (*applock.Handle, error) {
	began := time.Now()
	var failingSince time.Time
	for wait := timeout; ; {
		held, granted, err := r.try(wait)
		if granted {
			return held, nil
		}
		if err == nil {
			failingSince = time.Time{}
		} else if failingSince.IsZero() {
			failingSince = time.Now()
		}
		expired := timeout != applock.Forever && time.Since(began) >= timeout
		refused := errors.Is(err, applock.ErrUnsupported) || errors.Is(err, applock.ErrInvalid)
		if err == nil && expired {
			return nil, exitError{exitBusy, fmt.Errorf("%q is busy", r.name)}
		} else if err != nil && (expired || refused || time.Since(failingSince) > connectTimeout) {
			return nil, exitError{exitRunFailure, err}
		}
		time.Sleep(retryPause)
		switch {
		case err != nil:
			wait = 0 // an answer to this shows that the server is back
		case timeout == applock.Forever:
			wait = timeout
		default:
			wait = max(timeout-time.Since(began), 0)
		}
	}
}

// try returns neither a lock nor an error only if the server has said that the name is busy.
func (r request) try(wait time.Duration) (_ *applock.Handle, granted bool, _ error) {
	limit := wait + connectTimeout // a timeout of 0 does not limit the wait for a connection
	if wait == applock.Forever || limit < 0 {
		limit = math.MaxInt64
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer time.AfterFunc(limit, cancel).Stop()
	return applock.TryLockSession(r.db.WithContext(ctx), r.name, append(r.opts, applock.Timeout(wait))...)
}
