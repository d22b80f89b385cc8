package tdspeer

import (
	"fmt"
	"maps"
	"slices"
)

// Reply is the answer to a statement. The zero Reply is a success with no rows.
type Reply struct {
	// Out holds output parameters by name without the "@": an int, a string, or nil for
	// NULL. A name that is left out is not sent at all.
	Out map[string]any
	// Errors are the numbers of the errors to raise, in order.
	Errors       []int32
	RowsAffected int
	// RolledBack tells the driver that the server rolled the transaction back.
	RolledBack bool
	// Fatal marks the errors as the server's own failure.
	Fatal bool
	// Drop closes the connection without a reply.
	Drop bool
	// Hang sends nothing until the driver cancels the statement, which is acknowledged.
	Hang bool
}

func (r Reply) encode() ([]byte, error) {
	var tokens []byte
	status := doneCount
	for _, number := range r.Errors {
		tokens = append(tokens, raisedError(number)...)
		status |= doneError
	}
	if r.Fatal {
		status |= doneServerError
	}
	if r.RolledBack {
		tokens = append(tokens, transactionChange(Rollback)...)
	}
	for _, name := range slices.Sorted(maps.Keys(r.Out)) {
		token, err := returnValue(name, r.Out[name])
		if err != nil {
			return nil, fmt.Errorf("output parameter %s: %w", name, err)
		}
		tokens = append(tokens, token...)
	}
	return append(tokens, done(status, r.RowsAffected)...), nil
}
