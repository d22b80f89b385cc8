package otelapplock

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"go.opentelemetry.io/otel/attribute"

	"github.com/gorm-applock/applock"
)

// errorTypes is in order, as one error can match several.
var errorTypes = []struct {
	err  error
	name string
}{
	{applock.ErrTimeout, "timeout"},
	{applock.ErrCanceled, "canceled"},
	{applock.ErrDeadlock, "deadlock"},
	{applock.ErrLockLost, "lock_lost"},
	{applock.ErrStaleSnapshot, "stale_snapshot"},
	{applock.ErrLockOrder, "lock_order"},
	{applock.ErrTooManyLocks, "too_many_locks"},
	{applock.ErrUnsupported, "unsupported"},
	{applock.ErrInvalid, "invalid"},
	{applock.ErrNoTransaction, "no_transaction"},
	{context.DeadlineExceeded, "timeout"},
	{context.Canceled, "canceled"},
}

// withErrorType adds error.type to labels if there is an error. It is one of errorTypes, or else
// the Go type of the innermost error, so that it has few values.
func withErrorType(err error, labels ...attribute.KeyValue) []attribute.KeyValue {
	const errorType = attribute.Key("error.type")
	if err == nil {
		return labels
	}
	labels = slices.Clip(labels)
	for _, known := range errorTypes {
		if errors.Is(err, known.err) {
			return append(labels, errorType.String(known.name))
		}
	}
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return append(labels, errorType.String(fmt.Sprintf("%T", err)))
}
