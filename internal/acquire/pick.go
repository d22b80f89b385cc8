package acquire

import (
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/queue"
)

// PollInterval is how often a caller that cannot wait at the server asks again.
const PollInterval = 40 * time.Millisecond

// Choosing returns an attempt for up to limit of a's locks, which are in one mode: the first in the
// order of names that are free now. Its timeout bounds only getting a connection.
func (a *Attempt) Choosing(names []string, limit int) *Attempt {
	r, seen := a.Request, make(map[string]bool, len(names))
	for _, name := range names {
		if !seen[name] {
			candidate := a.Locks[0]
			candidate.Name, seen[name] = name, true
			r.candidates = append(r.candidates, candidate)
		}
	}
	r.limit = min(limit, len(r.candidates))
	if a.Traits.OneLock { // all are free, or none
		r.Timeout = 0
	}
	return a.For(r)
}

// Picks reports whether the server chooses among candidates. Where one lock stands for all names,
// there is no choice.
func (a *Attempt) Picks() bool {
	return (a.limit > 0 || a.Semaphore.Slots > 1) && !a.oneLock(a.Owner)
}

// Taken returns the locks that an answer has granted. For none, it is those that would be if all were free.
func (a *Attempt) Taken(answer engine.Answer) []lock.Lock {
	switch {
	case answer.Taken != nil:
		return answer.Taken
	case a.limit > 0:
		return a.candidates[:a.limit]
	default:
		return a.Locks
	}
}

func (a *Attempt) slots() []lock.Lock {
	slots := make([]lock.Lock, a.Semaphore.Slots)
	for i := range slots {
		slots[i].Key = a.Locks[0].Slot(i + 1)
	}
	return slots
}

// OwnSlot returns the slot that h holds of the attempt's semaphore, or else the attempt's one lock.
func (h *Holder) OwnSlot(a *Attempt) lock.Lock {
	for _, slot := range a.slots() {
		if h.Holds(slot.Key) {
			return slot
		}
	}
	return a.Locks[0]
}

// Assess returns the most names that h would hold with the attempt's, and why waiting for them
// could deadlock, if it could.
func (h *Holder) Assess(a *Attempt) (total int, orderErr error) {
	locks := a.Locks
	if a.Semaphore.Slots > 1 {
		locks = []lock.Lock{h.OwnSlot(a)}
	}
	added, total, orderErr := h.Compare(locks)
	if a.limit > 0 {
		return total - max(len(added)-a.limit, 0), nil
	} else if a.Try && a.Timeout == 0 {
		return total, nil
	}
	return total, orderErr
}

// Pick calls try with the attempt's candidates. For a semaphore it does so until a slot is free or
// the time is up.
func (h *Holder) Pick(a *Attempt, try func(candidates []lock.Lock) (engine.Answer, error)) (engine.Answer, error) {
	if a.limit > 0 {
		return try(a.candidates)
	}
	slots := a.slots()
	own := slices.Index(slots, h.OwnSlot(a)) // a transaction that asks again keeps its slot
	slots[0], slots[own] = slots[own], slots[0]

	w := a.queue().WaitForSlot(a.Locks[0].Key, len(slots), a.mayQueue())
	defer w.Leave()
	pause := func() bool { return a.Left() != 0 && w.Pause(a.Ctx, PollInterval, a.Left()) }
	waited := w.OthersWait() && a.Left() != 0
	if waited && !pause() && (!a.Try || a.Ctx.Err() != nil) { // only the server can tell a try that the name is busy
		return engine.Answer{Code: engine.TimedOut}, nil
	}
	for ; ; waited = true {
		answer, err := h.trySlots(a, slots, try)
		if answer.Granted() && waited {
			answer.Code = engine.GrantedAfterWait
		}
		if err != nil || answer.Code != engine.TimedOut || !pause() {
			return answer, err
		}
	}
}

// trySlots leaves resting slots to other processes, unless h has the first slot already, or too
// little time to wait for the end of a rest.
func (h *Holder) trySlots(a *Attempt, slots []lock.Lock, try func([]lock.Lock) (engine.Answer, error)) (engine.Answer, error) {
	if wait := a.ServerWait(); (wait == lock.Forever || wait > 2*queue.SlotRest) && !h.Holds(slots[0].Key) {
		slots = a.queue().NotResting(slots)
	}
	if len(slots) == 0 {
		return engine.Answer{Code: engine.TimedOut}, nil
	}
	return try(slots)
}
