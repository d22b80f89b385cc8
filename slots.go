package applock

import "github.com/gorm-applock/applock/internal/acquire"

// Slots makes a call's one name a semaphore: at most n callers hold it at once, across processes,
// as transaction or session locks. The mode must be Exclusive, and n at most [MaxLocks].
//
// Slot 1 is the name itself, and slot k is name + ":%slotk". Callers that disagree on n each use
// their own first n slots, so the largest n is the limit. A waiter gets whichever slot frees first.
// It polls, so a deadlock among semaphores ends in [ErrTimeout]. SQLite has one holder at a time.
//
// Waiters are served in order within a process, and busy processes take turns: one that has used a
// slot for half a second leaves it to the others for 50 ms. A call with under 100 ms left to wait
// takes any free slot.
func Slots(n int) Option {
	if n < 1 {
		return invalidOption("Slots(%d) is below 1", n)
	}
	return option(func(c *config) error {
		if c.Semaphore.Name == "" {
			return acquire.ErrSlotsNeedOneName
		}
		c.Semaphore.Slots = n
		return nil
	})
}
