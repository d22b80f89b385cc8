package session

import (
	"context"
	"runtime/debug"
	"slices"

	"github.com/gorm-applock/applock/internal/acquire"
)

// handleOf returns the innermost session lock under which ctx was made, or nil.
func handleOf(ctx context.Context) *Handle {
	h, _ := ctx.Value(acquire.SessionKey{}).(*Handle)
	return h
}

// nest gives h its attempt and its outer locks, and returns the parent of its context. Each of a
// series of handles may be taken under the context of the last, so h keeps none that it does not need.
func (h *Handle) nest(a *acquire.Attempt, scoped bool) context.Context {
	h.attempt, h.scoped = a, scoped
	var outer []*Handle
	innermost := handleOf(a.Ctx)
	if innermost != nil {
		outer = innermost.withOuter()
	}
	h.outer.Store(&outer)
	h.forgetReleased()
	if !scoped {
		values := context.WithoutCancel(a.Ctx)
		if innermost != nil && a.Ctx == innermost.ctx && !innermost.scoped {
			values = innermost.attempt.Ctx
		}
		h.attempt = a.Within(acquire.NewBudget(values, a.Timeout))
	}
	return context.WithValue(h.attempt.Ctx, acquire.SessionKey{}, h)
}

// forgetReleased drops the outer locks that no longer matter to Fence.
func (h *Handle) forgetReleased() {
	outer := slices.DeleteFunc(slices.Clone(*h.outer.Load()), func(o *Handle) bool { return o.released.Load() && o.Lost() == nil })
	h.outer.Store(&outer)
}

func (h *Handle) withOuter() []*Handle { return append(slices.Clip(*h.outer.Load()), h) }

// Holders implements acquire.SessionLock.
func (h *Handle) Holders() (holders []*acquire.Holder) {
	for _, each := range h.withOuter() {
		holders = append(holders, each.holder)
	}
	return holders
}

// logPanic stops the panic of an observer or a logger, on a goroutine that has no caller to pass it to.
func logPanic(a *acquire.Attempt) {
	if p := recover(); p != nil {
		a.Config.Logger.Error(a.Ctx, "applock: panic beside a session lock: %v\n%s", p, debug.Stack())
	}
}
