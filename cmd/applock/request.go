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

// attempt asks for a lock once. It returns neither done nor an error only if the server has said
// that the name is busy. db's context ends if the server stays silent, until answered is called.
type attempt func(db *gorm.DB, opts []applock.Option, answered func()) (done bool, err error)

// hold runs the job under the lock. It also stops the job when ctx ends.
func (r request) hold(ctx context.Context, timeout time.Duration, j job) error {
	var held *applock.Handle
	err := r.await(timeout, func(db *gorm.DB, opts []applock.Option, _ func()) (granted bool, err error) {
		held, granted, err = applock.TryLockSession(db, r.name, opts...)
		return granted, err
	})
	if err != nil {
		return err
	}
	both, cancel := context.WithCancel(held.Context())
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	outcome := context.Cause(ctx)
	if outcome == nil {
		outcome = j.supervise(both)
	}
	if err := held.Release(); errors.Is(err, applock.ErrLockLost) {
		return exitError{exitLost, err}
	} else if err != nil {
		warn(err)
	}
	return outcome
}

// await repeats ask until it is done, also past the end of a connection or the server's limit on
// statements. It gives up if the server has only failed for connectTimeout.
func (r request) await(timeout time.Duration, ask attempt) error {
	began := time.Now()
	var failingSince time.Time
	for wait := timeout; ; {
		done, err := r.try(wait, ask)
		if done {
			return err
		}
		if err == nil {
			failingSince = time.Time{}
		} else if failingSince.IsZero() {
			failingSince = time.Now()
		}
		expired := timeout != applock.Forever && time.Since(began) >= timeout
		refused := errors.Is(err, applock.ErrUnsupported) || errors.Is(err, applock.ErrInvalid)
		if err == nil && expired {
			return exitError{exitBusy, fmt.Errorf("%q is busy", r.name)}
		} else if err != nil && (expired || refused || time.Since(failingSince) > connectTimeout) {
			return exitError{exitRunFailure, err}
		}
		time.Sleep(retryPause)
		wait = remaining(timeout, began)
		if err != nil {
			wait = 0 // an answer to this shows that the server is back
		}
	}
}

func (r request) try(wait time.Duration, ask attempt) (done bool, _ error) {
	limit := wait + connectTimeout // a timeout of 0 does not limit the wait for a connection
	if wait == applock.Forever || limit < 0 {
		limit = math.MaxInt64
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	silence := time.AfterFunc(limit, cancel)
	defer silence.Stop()
	return ask(r.db.WithContext(ctx), append(r.opts, applock.Timeout(wait)), func() { silence.Stop() })
}

// remaining is what is left of a timeout.
func remaining(timeout time.Duration, began time.Time) time.Duration {
	if timeout == applock.Forever {
		return timeout
	}
	return max(timeout-time.Since(began), 0)
}
