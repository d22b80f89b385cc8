package engine

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Error numbers.
const (
	tsqlUnknownPrincipal = 1202
	tsqlDeadlock         = 1205
	tsqlLockTimeout      = 1222
	tsqlNotHeld          = 1223
	tsqlUpdateConflict   = 3960
)

func (sqlServer) Classify(err error) Fault {
	switch {
	case tsqlRaised(err, tsqlDeadlock, tsqlLockTimeout):
		return Transient
	case tsqlRaised(err, tsqlUpdateConflict):
		return Stale
	default:
		return Other
	}
}

func (sqlServer) CommitRefused(err error) bool {
	// A higher class is the server's own trouble, such as Azure's failover, and it or a
	// shutdown can follow the commit.
	const highestUserClass, shutdown = 16, 6005
	var raised tsqlError
	return errors.As(err, &raised) && raised.SQLErrorClass() <= highestUserClass && raised.SQLErrorNumber() != shutdown
}

type tsqlError interface {
	error
	SQLErrorNumber() int32
	SQLErrorClass() uint8
}

// tsqlRaised looks for numbers in the message too, which lists every error of the
// batch: SQLErrorNumber is only the last.
func tsqlRaised(err error, numbers ...int32) bool {
	var raised tsqlError
	return errors.As(err, &raised) && slices.ContainsFunc(numbers, func(number int32) bool {
		return raised.SQLErrorNumber() == number || strings.Contains(raised.Error(), fmt.Sprintf(" (%d)\nmssql: ", number))
	})
}
