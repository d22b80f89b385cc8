package txn

import (
	"slices"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// AcquireTogether is Acquire, but holds none of the new locks while it waits for another. So it closes no
// cycle with a transaction that takes them one by one, in whatever order.
func (t *Transaction) AcquireTogether(a *acquire.Attempt) (acquire.Result, error) {
	return t.acquire(a, func(a *acquire.Attempt) (engine.Answer, error) {
		for awaited := 0; ; {
			r := a.Request
			r.Locks = awaiting(a.Locks, awaited)
			answer, err := t.sendJoined(a.For(r), nil)
			if err != nil || answer.Granted() {
				return answer, err
			}
			waited := answer.At == 0
			awaited = slices.IndexFunc(a.Locks, func(l lock.Lock) bool { return l.Key == r.Locks[answer.At].Key })
			if waited || answer.Code != engine.TimedOut || a.Left() == 0 {
				answer.At = awaited
				return answer, nil
			}
		}
	})
}

// awaiting puts one lock first, and has the others refused unless they are free.
func awaiting(locks []lock.Lock, first int) []lock.Lock {
	all := slices.Clone(locks)
	for i := range all {
		all[i].NoWait = i != first
	}
	if first > 0 {
		all[0], all[first] = all[first], all[0]
	}
	return all
}
