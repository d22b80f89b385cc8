package lock

import (
	"errors"
	"fmt"
)

// ForecastError is a deadlock that a transaction will risk once its models stop only reporting.
type ForecastError struct {
	// Risk says what the code at Place would do, given what the code at Earlier has done.
	Risk, Place, Earlier string
}

// Remedy is what ends the risk of a ForecastError.
const Remedy = "take all the transaction's names at its start, with WithAppLocks, or with Acquire as its first statement"

func (e *ForecastError) Error() string {
	return fmt.Sprintf("%v: %s would %s at %s, and so could deadlock; %s", ErrLockOrder, e.Place, e.Risk, e.Earlier, Remedy)
}

func (*ForecastError) Unwrap() error { return ErrLockOrder }

// ErrBypass is in the report of a write that goes to a locked model's table, but not through that model.
var ErrBypass = errors.New("applock: the write takes no model lock")
