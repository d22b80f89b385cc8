package soak_test

import (
	"math"

	"github.com/anishathalye/porcupine"
)

// never is when an unacknowledged transfer returns: it may commit at any time.
const never = math.MaxInt64 - 2

// accountModel has an account as its state and as each operation's output, and an amount
// as the input. The version allows just one order, so the search hardly branches.
func accountModel(id int64) porcupine.Model {
	return porcupine.Model{
		Init: func() any { return account{ID: id, Balance: openingBalance} },
		Step: func(state, amount, read any) (bool, any) {
			return state == read, state.(account).plus(amount.(int64))
		},
	}
}

// checkLinearizable takes the accounts one by one, which keeps long histories tractable.
// The ledger says which open transfers count, and ties a transfer's two halves together.
func (h *history) checkLinearizable(f findings, committed map[int64]entry) {
	byAccount := map[int64][]porcupine.Operation{}
	add := func(read account, amount, called, returned int64) {
		byAccount[read.ID] = append(byAccount[read.ID], porcupine.Operation{Input: amount, Output: read, Call: called, Return: returned})
	}
	for id, o := range h.operations {
		if e, found := committed[id]; found {
			called, returned := o.span()
			add(account{e.FromID, e.Seen.FromBalance, e.Seen.FromVersion}, -o.Transfer.Amount, called, returned)
			add(account{e.ToID, e.Seen.ToBalance, e.Seen.ToVersion}, o.Transfer.Amount, called, returned)
		}
	}
	for _, final := range h.accounts {
		add(final, 0, never+1, never+2)
	}
	for id, operations := range byAccount {
		if result := porcupine.CheckOperationsTimeout(accountModel(id), operations, patience); result == porcupine.Illegal {
			f.add(errNotLinearizable, "account %d", id)
		} else if result != porcupine.Ok {
			f.add(errUndecided, "account %d", id)
		}
	}
}

// span runs from the first attempt to the first acknowledgement.
func (o *operation) span() (called, returned int64) {
	called, returned = never, never
	for _, a := range o.attempts {
		called = min(called, int64(a.called))
		if a.Outcome == acknowledged {
			returned = min(returned, int64(a.returned))
		}
	}
	return called, returned
}
