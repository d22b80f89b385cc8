package acquire

import (
	"errors"
	"slices"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// SessionKey is the key of a context's innermost session lock, which is a [SessionLock].
type SessionKey struct{}

// SessionLock is a session lock under which work runs.
type SessionLock interface {
	// Holders returns its own holder, and those of the session locks under which it was taken.
	Holders() []*Holder
}

// ErrHeldByContext is the cause of a deadlock with the caller's own session lock.
var ErrHeldByContext = errors.New("the context already holds this name as a session lock")

// checkContextHolders refuses a request that would wait for its own caller, in a cycle that the
// server cannot see.
func (a *Attempt) checkContextHolders() error {
	innermost, ok := a.Ctx.Value(SessionKey{}).(SessionLock)
	if !ok || a.limit > 0 {
		return nil
	}
	holders := innermost.Holders()
	held := func(l lock.Lock) bool {
		return slices.ContainsFunc(holders, func(h *Holder) bool { return h.Pool == a.Pool && h.Holds(l.Key) })
	}
	at := slices.IndexFunc(a.Locks, held)
	if at < 0 || a.Picks() && slices.ContainsFunc(a.slots(), func(slot lock.Lock) bool { return !held(slot) }) {
		return nil
	}
	return a.Refusal(StageQueue, engine.Answer{Code: engine.Deadlock, At: at, Cause: ErrHeldByContext})
}
