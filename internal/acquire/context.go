package acquire

import (
	"context"
	"errors"
	"slices"

	"github.com/gorm-applock/applock/internal/engine"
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

var errHeldByContext = errors.New("the context already holds this name as a session lock")

// checkContextHolders refuses a request that would wait for its own caller, in a cycle that the
// server cannot see.
func (a *Attempt) checkContextHolders() error {
	for _, h := range holdersOf(a.Ctx) {
		for i, l := range a.Locks {
			if _, held := h.Grant(l.Key); held && h.Pool == a.Pool {
				return a.Refusal(StageQueue, engine.Answer{Code: engine.Deadlock, At: i, Cause: errHeldByContext})
			}
		}
	}
	return nil
}
