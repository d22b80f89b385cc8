package queue

import (
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// A freed slot goes to the next caller in this process at once, so another process, which polls,
// would hardly ever find it free. A slot that this process has used for MaxSlotUse therefore rests:
// its callers leave it alone for SlotRest.
const (
	// SlotRest is longer than the interval between another process's polls.
	SlotRest = 50 * time.Millisecond
	// MaxSlotUse sets the cost of resting to a process that has no rival: under a tenth of its grants.
	MaxSlotUse = 10 * SlotRest
)

// slotUse is a series of holds of one slot. It ends when the slot has been free for SlotRest.
type slotUse struct {
	since time.Time
	rests bool
	end   *time.Timer
}

// SlotTaken returns since when this process has been using a slot that it has just been granted.
func (q *Queue) SlotTaken(slot lock.Key) (since time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	u := q.freedSlots[slot]
	if u == nil {
		return time.Now()
	}
	u.end.Stop()
	delete(q.freedSlots, slot)
	return u.since
}

// SlotFreed keeps what SlotTaken returned for the slot's next holder.
func (q *Queue) SlotFreed(slot lock.Key, since time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	// The end of a caller's own transaction may be seen after the next holder's.
	if other := q.freedSlots[slot]; other != nil && other.since.Before(since) {
		since = other.since
	}
	u := &slotUse{since: since, rests: time.Since(since) >= MaxSlotUse}
	q.freedSlots[slot] = u
	u.end = time.AfterFunc(SlotRest, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.freedSlots[slot] == u {
			delete(q.freedSlots, slot)
			q.wake(slot)
		}
	})
}

// NotResting returns those of slots that do not rest.
func (q *Queue) NotResting(slots []lock.Lock) []lock.Lock {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(slots), func(slot lock.Lock) bool {
		u := q.freedSlots[slot.Key]
		return u != nil && u.rests
	})
}
