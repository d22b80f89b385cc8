package soak_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
)

var (
	errMoney           = errors.New("money was not conserved")
	errLost            = errors.New("an acknowledged write is not in the database")
	errRepeated        = errors.New("a transfer happened more than once")
	errPhantom         = errors.New("a transaction that failed, or was never sent, is in the database")
	errWrongAnswer     = errors.New("an answer differs from the ledger")
	errUndelivered     = errors.New("a committed message did not arrive")
	errStrayMessage    = errors.New("a rolled-back message arrived")
	errNotLinearizable = errors.New("the history is not linearizable")
	errUndecided       = errors.New("the linearizability check timed out")
	errAfterCommit     = errors.New("an AfterCommit function ran too often or too seldom")
	errOverlap         = errors.New("two conflicting holders of a session lock overlapped")
	errMissedWrite     = errors.New("a holder of a session lock did not read the last write before it")
	errTooManyHolders  = errors.New("a semaphore had more holders than slots")
	errReported        = errors.New("a worker saw a violation")
)

// findings keeps the first example of each violation, so that a bad run stays readable.
type findings map[error]error

func (f findings) add(violation error, format string, args ...any) {
	if f[violation] == nil {
		f[violation] = fmt.Errorf("%w: %s", violation, fmt.Sprintf(format, args...))
	}
}

// check returns one error for each kind of violation.
func (h *history) check() []error {
	f := findings{}
	committed := h.checkLedger(f)
	h.checkMoney(f)
	h.checkAnswers(f, committed)
	h.checkMessages(f, committed)
	h.checkLinearizable(f, committed)
	h.checkHolds(f)
	for _, violation := range h.reported {
		f.add(errReported, "%s", violation)
	}
	return slices.Collect(maps.Values(f))
}

// checkLedger returns the entry of each committed transfer.
func (h *history) checkLedger(f findings) map[int64]entry {
	committed := map[int64]entry{}
	for _, e := range h.ledger {
		o := h.operations[e.TransferID]
		if o == nil || o.Transfer.Abort || !o.mayHaveCommitted() {
			f.add(errPhantom, "transfer %d: %+v", e.TransferID, o)
		}
		if _, repeated := committed[e.TransferID]; repeated {
			f.add(errRepeated, "transfer %d: %+v", e.TransferID, o)
		}
		committed[e.TransferID] = e
	}
	return committed
}

func (h *history) checkMoney(f findings) {
	excess := int64(-accountCount * openingBalance)
	for _, a := range h.accounts {
		excess += a.Balance
	}
	if excess != 0 {
		f.add(errMoney, "the total is off by %d", excess)
	}
}

func (h *history) checkAnswers(f findings, committed map[int64]entry) {
	for id, o := range h.operations {
		if !o.Path.isTransfer() {
			continue
		}
		stored, found := committed[id]
		originals, announced := 0, 0
		for _, a := range o.attempts {
			if a.Outcome != acknowledged {
				continue
			}
			if !found {
				f.add(errLost, "%+v", o)
			} else if a.Seen != stored.Seen {
				f.add(errWrongAnswer, "%+v, not %+v", o, stored)
			}
			if !a.Replayed {
				originals++
				if a.Announces {
					announced++
				}
			}
		}
		if originals > 1 {
			f.add(errRepeated, "%+v", o)
		}
		// Only a killed worker can have run the function without an answer.
		if runs := h.afterCommits[id]; runs < announced || runs > 1 || runs > announced && (!found || !o.ended(workerKilled)) {
			f.add(errAfterCommit, "%d times for %+v", runs, o)
		}
	}
}

func (h *history) checkMessages(f findings, committed map[int64]entry) {
	for id := range committed {
		if o := h.operations[id]; o != nil && o.Transfer.Message && h.deliveries[id] == 0 {
			f.add(errUndelivered, "transfer %d", id)
		}
	}
	for id := range h.deliveries {
		if _, found := committed[id]; !found {
			f.add(errStrayMessage, "transfer %d", id)
		}
	}
}
