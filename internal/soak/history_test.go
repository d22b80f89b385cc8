package soak_test

import (
	"slices"
	"time"
)

// history is all that the checks look at: what clients were told, and what is stored.
type history struct {
	operations map[int64]*operation
	// deliveries and afterCommits count by transfer.
	deliveries, afterCommits map[int64]int
	locksLost                int
	reported                 []string

	ledger   []entry
	accounts []account
	marks    []mark // in order of ID
}

func newHistory() *history {
	return &history{operations: map[int64]*operation{}, deliveries: map[int64]int{}, afterCommits: map[int64]int{}}
}

// operation is a request and every time that it was sent.
type operation struct {
	request
	attempts []attempt
}

type attempt struct {
	event
	called, returned time.Duration
}

func (h *history) add(r request, a attempt) {
	if h.operations[r.ID] == nil {
		h.operations[r.ID] = &operation{request: r}
	}
	h.operations[r.ID].attempts = append(h.operations[r.ID].attempts, a)
}

func (h *history) note(n notice) {
	switch {
	case n.Delivered != 0:
		h.deliveries[n.Delivered]++
	case n.AfterCommit != 0:
		h.afterCommits[n.AfterCommit]++
	case n.LockLost:
		h.locksLost++
	default:
		h.reported = append(h.reported, n.Violation)
	}
}

func (o *operation) ended(how outcome) bool {
	return slices.ContainsFunc(o.attempts, func(a attempt) bool { return a.Outcome == how })
}

// outcome is the most that any attempt allows.
func (o *operation) outcome() outcome {
	for _, best := range []outcome{acknowledged, commitUnknown, workerKilled, busy} {
		if o.ended(best) {
			return best
		}
	}
	return failed
}

func (o *operation) mayHaveCommitted() bool { return o.outcome() != failed && o.outcome() != busy }
