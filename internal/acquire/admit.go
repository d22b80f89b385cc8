package acquire

import (
	"cmp"
	"context"
	"database/sql"
	"slices"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/queue"
)

// Admit waits in the local queue, holding no connection, and then calls try, which takes a
// connection and asks the server for the locks as they were admitted. Unless they are granted,
// undo gives that connection back. After a grant h keeps its place in the queue until it ends.
func (h *Holder) Admit(a *Attempt, try func([]lock.Lock) (engine.Answer, error), undo func(inDoubt bool)) error {
	tryOrUndo := func(locks []lock.Lock) (answer engine.Answer, err error) {
		err = RetryBadConn(a.DB, func() (err error) {
			if answer, err = try(locks); err != nil || !answer.Granted() {
				undo(err != nil)
			}
			return err
		})
		return answer, err
	}
	return a.Observed(func() (waited bool, err error) {
		if a.Picks() {
			waited, err = h.admitCandidates(a, tryOrUndo)
		} else {
			waited, err = h.admitAll(a, tryOrUndo)
		}
		if err == nil {
			h.ticket.Granted(a.Owner == engine.Session)
		}
		return waited, err
	})
}

// mayQueue is false for a caller that already holds a connection. It could close a cycle through
// the queue that the server cannot see.
func (a *Attempt) mayQueue() bool {
	_, pinned := a.Source.(*sql.Conn)
	return a.Joined == nil && !pinned
}

func (h *Holder) admitAll(a *Attempt, try func([]lock.Lock) (engine.Answer, error)) (waited bool, _ error) {
	locks := slices.Clone(a.Locks) // the queue marks those that may not wait
	var blocked *queue.Blocked
	if a.mayQueue() {
		h.ticket, blocked = a.queue.Enter(a.Ctx, locks, a.Left())
	}
	for {
		if blocked != nil && a.Try && a.Ctx.Err() == nil {
			// Those ahead may only be waiting for a connection, so the name need not be busy.
			waited = true
			h.ticket, blocked = a.queue.Enter(a.Ctx, locks, 0)
		}
		if blocked != nil {
			return true, a.Refusal(StageQueue, engine.Answer{Code: engine.TimedOut, At: blocked.At})
		}
		waited = waited || h.ticket.Queued()
		switch answer, err := try(locks); {
		case err != nil:
			return waited, err
		case answer.Granted():
			return waited || answer.Code == engine.GrantedAfterWait, nil
		case answer.Code == engine.TimedOut && len(locks) > 0 && locks[answer.At].NoWait && a.Left() != 0:
			waited = true
			h.ticket, blocked = h.ticket.Requeue(a.Ctx, locks, a.Left(), answer.At)
		default:
			return waited, a.Refusal(StageServer, answer)
		}
	}
}

func (h *Holder) admitCandidates(a *Attempt, try func([]lock.Lock) (engine.Answer, error)) (waited bool, _ error) {
	stage := StageQueue
	answer, err := h.Pick(a, func(candidates []lock.Lock) (engine.Answer, error) {
		free := a.queue.Free(candidates)
		if len(free) == 0 {
			return engine.Answer{Code: engine.TimedOut}, nil
		}
		stage = StageServer
		return try(free)
	})
	if err != nil {
		return false, err
	} else if !answer.Granted() {
		return false, a.Refusal(stage, answer)
	}
	h.ticket = a.queue.Hold(answer.Taken)
	return answer.Code == engine.GrantedAfterWait, nil
}

// Ask sends r, which has all or some of the attempt's locks or candidates, to the server. A
// refusal's index is into the attempt's locks. An error is the engine's, for [Attempt.Failure].
func (h *Holder) Ask(ctx context.Context, a *Attempt, c engine.Conn, r engine.Request) (engine.Answer, error) {
	r.Owner, r.AllowStale, r.Wait = a.Owner, r.AllowStale || a.AllowStale, a.ServerWait()
	r.Announce, a.asker = a.Announce, h
	c.Shown = cmp.Or(c.Shown, &h.shown)
	if a.Picks() {
		r.Wait, r.Limit, r.Holds = 0, max(a.limit, 1), h.Holds
		defer h.Waiting(a.Locks)()
	} else {
		defer h.Waiting(r.Locks)()
	}
	answer, err := a.Engine.Acquire(ctx, c, r)
	if err != nil {
		return answer, err
	}
	if answer.Granted() && r.Announce {
		if answer.Taken != nil {
			r.Locks = answer.Taken
		}
		c.Shown.Announce(r.Locks)
	}
	if !answer.Granted() && len(r.Locks) > 0 {
		refused := r.Locks[answer.At].Key
		answer.At = max(slices.IndexFunc(a.Locks, func(l lock.Lock) bool { return l.Key == refused }), 0)
	}
	return answer, nil
}
