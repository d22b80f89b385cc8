package acquire

import (
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// LeaseBackoff is the pause between looks at a name that somebody else has leased.
var LeaseBackoff = Backoff{First: PollInterval, Limit: 250 * time.Millisecond}

// lateTries is how often a request that has met a conflict is repeated although its time is up. A try has none to begin with.
const lateTries = 3

// repeat calls try for as long as its answer asks for that. Between the calls it holds no connection.
func (h *Holder) repeat(a *Attempt, locks []lock.Lock, try func([]lock.Lock) (engine.Answer, error)) (engine.Answer, error) {
	for pauses, late := 0, 0; ; {
		answer, err := try(locks)
		if answer.Granted() && pauses > 0 {
			answer.Code = engine.GrantedAfterWait
		}
		switch {
		case err != nil || answer.Again == 0 || a.Ctx.Err() != nil:
			return answer, err
		case answer.Again == engine.Later:
			pauses++
			if a.Picks() || a.oneLock(a.Owner) || !h.Pause(a, locks, LeaseBackoff.Delay(pauses)) {
				return answer, nil
			}
		case a.Left() == 0:
			late++
			if late > lateTries {
				return answer, nil
			}
		}
	}
}

// stepAside pauses outside the queue, where one lock stands for all names and so everybody would wait
// behind h, even the lease's holder. It reports whether there is time for another try.
func (h *Holder) stepAside(a *Attempt, locks []lock.Lock) bool {
	h.ticket.Leave()
	// Each try takes the write lock, which the holder needs to renew or release.
	return h.Pause(a, locks, min(PollInterval+a.Spent(), LeaseBackoff.Limit))
}

// Pause has h wait for locks in this process, for up to d. It reports whether there is time for another try.
func (h *Holder) Pause(a *Attempt, locks []lock.Lock, d time.Duration) bool {
	defer h.Waiting(locks)()
	left := a.Left()
	if left != lock.Forever {
		d = min(d, left)
	}
	return left != 0 && Sleep(a.Ctx, d)
}

// pastLeases gives the engine the choice where one lock stands for all names, as some may be leased.
func (h *Holder) pastLeases(a *Attempt, r engine.Request) engine.Request {
	switch {
	case !a.Traits.OneLock || a.Engine.Leases() == nil:
	case a.limit > 0:
		r.Locks, r.Limit = a.candidates, a.limit
	case a.Semaphore.Slots > 1:
		r.Locks, r.Limit = append([]lock.Lock{h.OwnSlot(a)}, a.slots()...), 1
	}
	return r
}
