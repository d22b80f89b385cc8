package soak_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

// soundHistory has two acknowledged transfers in turn, an open one that committed, and a failed
// one. From id 5 on it has the holds below.
func soundHistory() *history {
	h := newHistory()
	h.accounts = openingAccounts()
	var a attempt
	for i, result := range []outcome{acknowledged, acknowledged, commitUnknown, failed} {
		r := request{ID: int64(i + 1), Path: viaAppLocks, Transfer: transfer{From: 1, To: 2, Amount: 10, Message: true}}
		from, to := h.accounts[0], h.accounts[1]
		read := seen{from.Balance, from.Version, to.Balance, to.Version}
		a = attempt{event: event{Outcome: result, Seen: read, Announces: true}, called: a.returned + 1, returned: a.returned + 2}
		h.add(r, a)
		if result != failed {
			h.accounts[0], h.accounts[1] = from.plus(-r.Transfer.Amount), to.plus(r.Transfer.Amount)
			h.ledger = append(h.ledger, entry{TransferID: r.ID, FromID: from.ID, ToID: to.ID, Seen: read})
			h.deliveries[r.ID]++
		}
		if result == acknowledged {
			h.afterCommits[r.ID]++
		}
	}
	shard, slot := hold{Name: shardName(0)}, hold{Name: semaphoreName}
	shared := hold{Name: shard.Name, Shared: true}
	for _, r := range []request{
		{ID: 5, Path: viaLead, Hold: shard}, {ID: 6, Path: viaHandle, Hold: shard},
		{ID: 7, Path: viaHandle, Hold: shared}, {ID: 8, Path: viaHandle, Hold: shared},
		{ID: 9, Path: viaTransactionSlot, Hold: slot}, {ID: 10, Path: viaSessionSlot, Hold: slot},
		{ID: 11, Path: viaSessionSlot, Hold: slot}, {ID: 12, Path: viaSessionSlot, Hold: slot},
	} {
		h.add(r, attempt{event: event{Outcome: acknowledged, Term: r.ID}})
	}
	h.operations[11].attempts[0].Outcome = failed // it lost its slot to 9, which need not wait for Fence
	h.setMarks(5, 5, 6, 6, 7, 8, 7, 8, 10, 11, 9, 9, 11, 10, 12, 12)
	return h
}

// setMarks writes one mark for each of the holds in turn. Each has read the one before.
func (h *history) setMarks(holds ...int64) {
	h.marks = nil
	for i, id := range holds {
		o := h.operations[id]
		h.marks = append(h.marks, mark{ID: int64(i + 1), Previous: int64(i), Name: o.Hold.Name, Shared: o.Hold.Shared, Term: id, RequestID: id})
	}
}

// Switching a protection off trips only some of the checks, so each is also shown a forged history.
func TestCheckFindsEachViolation(t *testing.T) {
	require.Empty(t, soundHistory().check())
	first := func(h *history) *attempt { return &h.operations[1].attempts[0] }
	for name, forgery := range map[string]struct {
		want   error
		tamper func(h *history)
	}{
		"money made":         {errMoney, func(h *history) { h.accounts[5].Balance++ }},
		"entry lost":         {errLost, func(h *history) { h.ledger = h.ledger[1:] }},
		"booked twice":       {errRepeated, func(h *history) { h.ledger = append(h.ledger, h.ledger[0]) }},
		"run twice":          {errRepeated, func(h *history) { h.add(h.operations[1].request, *first(h)) }},
		"failure committed":  {errPhantom, func(h *history) { first(h).Outcome = failed }},
		"abort committed":    {errPhantom, func(h *history) { h.operations[3].Transfer.Abort = true }},
		"never sent":         {errPhantom, func(h *history) { delete(h.operations, 1) }},
		"wrong answer":       {errWrongAnswer, func(h *history) { first(h).Seen.ToBalance++ }},
		"message lost":       {errUndelivered, func(h *history) { delete(h.deliveries, 3) }},
		"rolled-back sent":   {errStrayMessage, func(h *history) { h.deliveries[4]++ }},
		"read of the future": {errNotLinearizable, func(h *history) { first(h).called, first(h).returned = 100, 101 }},
		"unbooked write":     {errNotLinearizable, func(h *history) { h.accounts[0].Version++ }},

		"AfterCommit skipped":     {errAfterCommit, func(h *history) { delete(h.afterCommits, 1) }},
		"AfterCommit twice":       {errAfterCommit, func(h *history) { h.afterCommits[1]++ }},
		"AfterCommit in doubt":    {errAfterCommit, func(h *history) { h.afterCommits[3]++ }},
		"AfterCommit on rollback": {errAfterCommit, func(h *history) { h.afterCommits[4]++ }},
		"seen by a worker":        {errReported, func(h *history) { h.note(notice{Violation: "an old snapshot"}) }},

		"mark lost":            {errLost, func(h *history) { h.marks = h.marks[:len(h.marks)-1] }},
		"failed slot wrote":    {errPhantom, func(h *history) { h.operations[9].attempts[0].Outcome = failed }},
		"old read":             {errMissedWrite, func(h *history) { h.marks[2].Previous-- }},
		"late write":           {errOverlap, func(h *history) { h.setMarks(5, 6, 6, 5) }},
		"writer among readers": {errOverlap, func(h *history) { h.setMarks(7, 6, 6, 7) }},
		"reader beside writer": {errOverlap, func(h *history) { h.setMarks(6, 7, 7, 6) }},
		"loss not reported":    {errTooManyHolders, func(h *history) { h.operations[11].attempts[0].Outcome = acknowledged }},
		"lost slot not fenced": {errTooManyHolders, func(h *history) { h.setMarks(10, 11, 12, 12, 11, 10) }},
	} {
		t.Run(name, func(t *testing.T) {
			h := soundHistory()
			forgery.tamper(h)
			require.ErrorIs(t, errors.Join(h.check()...), forgery.want)
		})
	}
}
