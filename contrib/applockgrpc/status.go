package applockgrpc

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
)

// Status maps an error from applock or once to a status, which does not disclose the error's text:
//
//   - Unavailable for a busy name or key, as nothing was done;
//   - Aborted for [applock.ErrLockLost];
//   - DeadlineExceeded or Canceled for [applock.ErrCanceled];
//   - Unknown for [applock.ErrCommitUnknown], which is safe to retry only with a key;
//   - InvalidArgument for [once.ErrConflict];
//   - an error's own status if it has one, OK for nil, and Internal for anything else.
//
// The interceptors apply it to their own errors, and to those of applock and once that a handler
// returns. Outer interceptors can still match the cause with errors.Is.
func Status(err error) *status.Status {
	if s := known(err); s != nil {
		return s
	}
	if s, ok := status.FromError(err); ok {
		return s
	}
	return status.New(codes.Internal, "internal error")
}

func known(err error) *status.Status {
	switch {
	case errors.Is(err, once.ErrConflict):
		return status.New(codes.InvalidArgument, "the idempotency key was already used for another request")
	case errors.Is(err, applock.ErrCommitUnknown):
		return status.New(codes.Unknown, "the call may or may not have taken effect")
	case errors.Is(err, applock.ErrLockLost):
		return status.New(codes.Aborted, "the call lost its lock")
	case errors.Is(err, applock.ErrTimeout), errors.Is(err, applock.ErrDeadlock):
		return status.New(codes.Unavailable, "the resource is busy")
	case errors.Is(err, applock.ErrCanceled) && errors.Is(err, context.DeadlineExceeded):
		return status.New(codes.DeadlineExceeded, "the call's deadline has passed")
	case errors.Is(err, applock.ErrCanceled):
		return status.New(codes.Canceled, "the call was canceled")
	}
	return nil
}

// isOurs reports whether err comes from applock or once, and so may name resources and holders.
func isOurs(err error) bool {
	if errors.As(err, new(statusError)) { // an inner interceptor has mapped it
		return false
	}
	return known(err) != nil || errors.As(err, new(*applock.Error)) || slices.ContainsFunc(misuses, func(misuse error) bool { return errors.Is(err, misuse) })
}

var misuses = []error{
	applock.ErrInvalid, applock.ErrNotHeld, applock.ErrUnsupported, applock.ErrStaleSnapshot, applock.ErrLockOrder, applock.ErrTooManyLocks,
}

// statusError shows the client a status, and outer interceptors its cause.
type statusError struct {
	status *status.Status
	cause  error
}

func (e statusError) Error() string              { return e.status.Err().Error() }
func (e statusError) GRPCStatus() *status.Status { return e.status }
func (e statusError) Unwrap() error              { return e.cause }
