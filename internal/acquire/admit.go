package acquire

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"slices"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/queue"
)

// Admit waits in the local queue, holding no connection, and then calls try, which takes a
// connection and asks the server for the locks as they were admitted. Unless they are granted,
// undo gives that connection back. After a grant h keeps its place in the queue until it ends.
func (h *Holder) Admit(a *Attempt, try func([]lock.Lock) (engine.Answer, error), undo func(inDoubt bool)) (Result, error) {
	tryOrUndo := func(locks []lock.Lock) (answer engine.Answer, err error) {
		_ = gormx.RetryBadConn(a.DB, func() error {
			answer, err = try(locks)
			// The pool's next connection may be to the new primary.
			demoted := errors.Is(answer.Cause, engine.ErrReadOnly) && (a.mayQueue() || a.Owner == engine.Session)
			if err != nil || !answer.Granted() {
				undo(err != nil || demoted)
			}
			if demoted {
				return driver.ErrBadConn
			}
			return err
		})
		return answer, err
	}
	tryAgain := func(locks []lock.Lock) (engine.Answer, error) { return h.repeat(a, locks, tryOrUndo) }
	admit := h.admitAll
	if a.Picks() {
		admit = h.admitCandidates
	}
	return a.Observed(func() (engine.Answer, error) {
		answer, err := admit(a, tryAgain)
		if err == nil {
			h.ticket.Granted(a.Owner == engine.Session)
		}
		return answer, err
	})
}

// mayQueue is false for a caller that already holds a connection. It could close a cycle through
// the queue that the server cannot see.
func (a *Attempt) mayQueue() bool {
	_, pinned := a.Source.(*sql.Conn)
	return a.Joined == nil && !pinned
}

func (h *Holder) admitAll(a *Attempt, try func([]lock.Lock) (engine.Answer, error)) (engine.Answer, error) {
	locks := slices.Clone(a.Locks) // the queue marks those that may not wait
	var blocked *queue.Blocked
	if a.mayQueue() {
		h.ticket, blocked = a.queue().Enter(a.Ctx, locks, a.Left())
	}
	for waited := false; ; waited = true {
		if blocked != nil && a.Try && a.Ctx.Err() == nil {
			// Those ahead may only be waiting for a connection, so the name need not be busy.
			waited = true
			h.ticket, blocked = a.queue().Enter(a.Ctx, locks, 0)
		}
		if blocked != nil {
			return engine.Answer{}, a.Refusal(StageQueue, engine.Answer{Code: engine.TimedOut, At: blocked.At})
		}
		answer, err := try(locks)
		switch {
		case err != nil:
			return answer, err
		case answer.Granted() && (waited || h.ticket.Queued()):
			answer.Code = engine.GrantedAfterWait
			return answer, nil
		case answer.Granted():
			return answer, nil
		case answer.Again == engine.Later && a.oneLock(a.Owner):
			if !h.stepAside(a, locks) {
				return answer, a.Refusal(StageServer, answer)
			} else if a.mayQueue() {
				h.ticket, blocked = a.queue().Enter(a.Ctx, locks, a.Left())
			}
			continue
		case answer.Code != engine.TimedOut || len(locks) == 0 || !locks[answer.At].NoWait || a.Left() == 0:
			return answer, a.Refusal(StageServer, answer)
		}
		h.ticket, blocked = h.ticket.Requeue(a.Ctx, locks, a.Left(), answer.At)
	}
}

func (h *Holder) admitCandidates(a *Attempt, try func([]lock.Lock) (engine.Answer, error)) (engine.Answer, error) {
	stage := StageQueue
	answer, err := h.Pick(a, func(candidates []lock.Lock) (engine.Answer, error) {
		free := a.queue().Free(candidates)
		if len(free) == 0 {
			return engine.Answer{Code: engine.TimedOut}, nil
		}
		stage = StageServer
		return try(free)
	})
	if err != nil {
		return answer, err
	} else if !answer.Granted() {
		return answer, a.Refusal(stage, answer)
	}
	h.ticket = a.queue().Hold(answer.Taken)
	return answer, nil
}

// Ask sends r, which has all or some of the attempt's locks or candidates, to the server. A
// refusal's index is into the attempt's locks. An error is the engine's, for [Attempt.Failure].
func (h *Holder) Ask(ctx context.Context, a *Attempt, c engine.Conn, r engine.Request) (engine.Answer, error) {
	r.Owner, r.AllowStale, r.Wait = a.Owner, r.AllowStale || a.AllowStale, a.ServerWait()
	r.Announce, r.SingleWriter, r.Holds = a.Announce, a.SingleWriter, h.Holds
	c.Shown = cmp.Or(c.Shown, &h.shown)
	if a.Picks() {
		r.Wait, r.Limit = 0, max(a.limit, 1)
		defer h.Waiting(a.Locks)()
	} else {
		defer h.Waiting(r.Locks)()
		r = h.pastLeases(a, r)
	}
	answer, err := a.Engine.Acquire(ctx, c, r)
	if err != nil {
		return answer, err
	}
	if answer.Warning != "" {
		a.Warn(answer.Warning)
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
