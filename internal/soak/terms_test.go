package soak_test

import "slices"

// term is one grant of a session lock or a slot, from its first committed mark to its last.
type term struct {
	mark  // the first
	last  int64
	marks int
}

// terms returns each name's terms, in order of their first marks.
func (h *history) terms() (byName map[string][]*term, byID map[int64]*term) {
	byName, byID = map[string][]*term{}, map[int64]*term{}
	for _, m := range h.marks {
		t := byID[m.Term]
		if t == nil {
			t = &term{mark: m}
			byID[m.Term], byName[m.Name] = t, append(byName[m.Name], t)
		}
		t.last = m.ID
		t.marks++
	}
	return byName, byID
}

// checkHolds uses no clock. A holder may lose its lock at any time, but what it commits under
// Fence must come before all that its successor writes.
func (h *history) checkHolds(f findings) {
	byName, byID := h.terms()
	for name, terms := range byName {
		if name != semaphoreName {
			checkExclusion(f, terms)
		}
	}
	if crowd := h.mostSlotHolders(byName[semaphoreName]); len(crowd) > slotCount {
		f.add(errTooManyHolders, "%+v", crowd)
	}
	h.checkReads(f)
	for _, o := range h.operations {
		if o.Path.isTransfer() {
			continue
		}
		t := byID[o.attempts[0].Term]
		if o.outcome() == acknowledged && (t == nil || t.marks != marksPerHold) {
			f.add(errLost, "%+v", o)
		} else if o.Path == viaTransactionSlot && t != nil && !o.mayHaveCommitted() {
			f.add(errPhantom, "%+v", o)
		}
	}
}

// eachStart calls visit at the start of each term, with all that are open then. The new one is last.
func eachStart(terms []*term, visit func(open []term)) {
	var open []term
	for _, t := range terms {
		open = append(slices.DeleteFunc(open, func(other term) bool { return other.last < t.ID }), *t)
		visit(open)
	}
}

func checkExclusion(f findings, terms []*term) {
	eachStart(terms, func(open []term) {
		if len(open) > 1 && slices.ContainsFunc(open, func(t term) bool { return !t.Shared }) {
			f.add(errOverlap, "%+v", open)
		}
	})
}

// mostSlotHolders returns the largest set of terms that must each have had a slot at one moment.
// A transaction does not wait for Fence, so it may rightly overlap a session holder that has lost
// its slot. So there are two counts: of all session holders, and of all holders that lost nothing.
func (h *history) mostSlotHolders(terms []*term) (most []term) {
	for _, leftOut := range []func(o *operation) bool{
		func(o *operation) bool { return o.Path == viaTransactionSlot },
		func(o *operation) bool { return o.Path == viaSessionSlot && o.outcome() != acknowledged },
	} {
		counted := slices.DeleteFunc(slices.Clone(terms), func(t *term) bool { return leftOut(h.operations[t.RequestID]) })
		eachStart(counted, func(open []term) {
			if len(open) > len(most) {
				most = slices.Clone(open)
			}
		})
	}
	return most
}

// checkReads finds a transaction that was still open when its successor started, which the order
// of IDs alone would not show.
func (h *history) checkReads(f findings) {
	latest := map[string]int64{}
	for _, m := range h.marks {
		if m.Name != semaphoreName && !m.Shared && m.Previous != latest[m.Name] {
			f.add(errMissedWrite, "%+v follows mark %d", m, latest[m.Name])
		}
		latest[m.Name] = m.ID
	}
}
