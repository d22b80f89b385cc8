package acquire

import (
	"context"
	"errors"
	"slices"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

type holdersKey struct{}

// WithHolder returns a context for work that runs under h's session lock.
func WithHolder(ctx context.Context, h *Holder) context.Context {
	return context.WithValue(ctx, holdersKey{}, append(slices.Clip(holdersOf(ctx)), h))
}

func holdersOf(ctx context.Context) []*Holder {
	holders, _ := ctx.Value(holdersKey{}).([]*Holder)
	return holders
}

// ErrHeldByContext is the cause of a deadlock with the caller's own session lock.
var ErrHeldByContext = errors.New("the context already holds this name as a session lock")

// checkContextHolders refuses a request that would wait for its own caller, in a cycle that the
// server cannot see.
func (a *Attempt) checkContextHolders() error {
	holders := holdersOf(a.Ctx)
	if len(holders) == 0 || a.limit > 0 {
		return nil
	}
	held := func(l lock.Lock) bool {
		return slices.ContainsFunc(holders, func(h *Holder) bool { return h.Pool == a.Pool && h.Holds(l.Key) })
	}
	at := slices.IndexFunc(a.Locks, held)
	if at < 0 || a.Picks() && slices.ContainsFunc(a.slots(), func(slot lock.Lock) bool { return !held(slot) }) {
		return nil
	}
	return a.Refusal(StageQueue, engine.Answer{Code: engine.Deadlock, At: at, Cause: ErrHeldByContext})
}
