package lock

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// The root package exports and documents these.
var (
	ErrTimeout       = errors.New("applock: timed out")
	ErrCanceled      = errors.New("applock: canceled")
	ErrDeadlock      = errors.New("applock: deadlock")
	ErrInvalid       = errors.New("applock: invalid request")
	ErrNoTransaction = errors.New("applock: no open transaction")
	ErrNotHeld       = errors.New("applock: lock not held")
	ErrUnsupported   = errors.New("applock: unsupported")
	ErrStaleSnapshot = errors.New("applock: stale snapshot")
	ErrLockOrder     = errors.New("applock: lock out of order")
	ErrTooManyLocks  = errors.New("applock: too many locks")
	ErrLockLost      = errors.New("applock: lock lost")
	ErrCommitUnknown = errors.New("applock: no answer to COMMIT")
)

// Wrap returns an error that matches kind and, if there is one, cause.
func Wrap(kind, cause error) error {
	if cause == nil {
		return kind
	}
	return fmt.Errorf("%w: %w", kind, cause)
}

// Canceled is the error for a context that has ended, and nil for one that has not. A dial can time
// out at the deadline before the context's own timer has fired, so the clock counts too.
func Canceled(ctx context.Context) error {
	if ctx.Err() == nil {
		if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
			return Wrap(ErrCanceled, context.DeadlineExceeded)
		}
		return nil
	}
	cause := context.Cause(ctx)
	if !errors.Is(cause, ctx.Err()) {
		cause = Wrap(ctx.Err(), cause)
	}
	return Wrap(ErrCanceled, cause)
}
