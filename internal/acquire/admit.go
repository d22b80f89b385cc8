package acquire

import (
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
	return a.Observed(func() (waited bool, err error) {
		locks := slices.Clone(a.Locks) // the queue marks those that may not wait
		// A caller that already holds a connection could close a cycle through the queue
		// that the server cannot see.
		var blocked *queue.Blocked
		if _, pinned := a.Source.(*sql.Conn); a.Joined == nil && !pinned {
			h.ticket, blocked = a.queue.Enter(a.Ctx, locks, a.Left())
		}
		for blocked == nil {
			waited = waited || h.ticket.Queued()
			var answer engine.Answer
			err := RetryBadConn(a.DB, func() (err error) {
				if answer, err = try(locks); err != nil || !answer.Granted() {
					undo(err != nil)
				}
				return err
			})
			switch {
			case err != nil:
				return waited, err
			case answer.Granted():
				h.ticket.Granted(a.Owner == engine.Session)
				return waited || answer.Code == engine.GrantedAfterWait, nil
			case answer.Code == engine.TimedOut && len(locks) > 0 && locks[answer.At].NoWait && a.Left() != 0:
				waited = true
				h.ticket, blocked = h.ticket.Requeue(a.Ctx, locks, a.Left(), answer.At)
			default:
				return waited, a.Refusal(StageServer, answer)
			}
		}
		return true, a.Refusal(StageQueue, engine.Answer{Code: engine.TimedOut, At: blocked.At})
	})
}

// Ask sends r, which has all or some of the attempt's locks, to the server. A refusal's index is
// into the attempt's locks.
func (h *Holder) Ask(ctx context.Context, a *Attempt, c engine.Conn, r engine.Request) (engine.Answer, error) {
	h.setAsking(slices.Clone(r.Locks))
	defer h.setAsking(nil)
	r.Owner, r.AllowStale, r.Wait = a.Owner, a.AllowStale, a.ServerWait()
	answer, err := a.Engine.Acquire(ctx, c, r)
	if err != nil {
		return answer, a.Failure(ctx, StageServer, err)
	}
	if !answer.Granted() && len(r.Locks) > 0 {
		refused := r.Locks[answer.At].Key
		answer.At = slices.IndexFunc(a.Locks, func(l lock.Lock) bool { return l.Key == refused })
	}
	return answer, nil
}
