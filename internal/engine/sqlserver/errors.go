package sqlserver

import (
	"errors"
	"reflect"
	"slices"

	"github.com/gorm-applock/applock/internal/engine"
)

// Error numbers.
const (
	tsqlDataMoved        = 601
	tsqlUnknownPrincipal = 1202
	tsqlDeadlock         = 1205
	tsqlLockTimeout      = 1222
	tsqlUpdateConflict   = 3960
)

func (Engine) Classify(err error) engine.Fault {
	switch {
	case tsqlRaised(err, tsqlDeadlock, tsqlLockTimeout):
		return engine.Transient
	case tsqlRaised(err, tsqlUpdateConflict):
		return engine.Stale
	case tsqlRaised(err, tsqlDataMoved):
		return engine.Moved
	default:
		return engine.Other
	}
}

func (Engine) Deadlocked(err error) bool { return tsqlRaised(err, tsqlDeadlock) }

// tsqlRolledBack are the errors that prove a rollback: a missing or uncommittable transaction, and the
// conflicts of memory-optimized tables. Any other, such as that of Azure's failover, can follow the
// commit. So can the driver's own error 0, for a transaction that has ended in any way.
var tsqlRolledBack = []int32{tsqlDeadlock, 3902, 3930, 3971, 3998, tsqlUpdateConflict, 41301, 41302, 41305, 41325}

func (Engine) CommitRefused(err error) bool {
	// The driver wraps the last error that it saw in a ServerError when the server gives up.
	raised, plain := err.(tsqlError) //nolint:errorlint // a wrapped one proves nothing
	return plain && slices.Contains(tsqlRolledBack, raised.SQLErrorNumber())
}

type tsqlError interface {
	error
	SQLErrorNumber() int32
}

// tsqlRaised looks for numbers among all the errors of the batch, as SQLErrorNumber is only
// the last. The driver lists them in the field All, and this package does not import it.
func tsqlRaised(err error, numbers ...int32) bool {
	var last tsqlError
	if !errors.As(err, &last) {
		return false
	}
	found := slices.Contains(numbers, last.SQLErrorNumber())
	if fields := reflect.Indirect(reflect.ValueOf(last)); fields.Kind() == reflect.Struct {
		if all := fields.FieldByName("All"); all.Kind() == reflect.Slice {
			for _, each := range all.Seq2() {
				raised, ok := each.Interface().(tsqlError)
				found = found || ok && slices.Contains(numbers, raised.SQLErrorNumber())
			}
		}
	}
	return found
}
