package acquire

import (
	"fmt"
	"runtime"
	"time"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// stack is where a holder asked for its first lock. It is resolved only if an error's text needs it.
type stack [24]uintptr

// capture leaves out itself and its caller.
func (s *stack) capture() { runtime.Callers(3, s[:]) }

// blockedError adds a holder in this process to the error of a wait that ran out.
type blockedError struct {
	error
	stack stack
	age   time.Duration
}

func (e blockedError) Error() string {
	return fmt.Sprintf("%v: held in this process for %s by %s", e.error, e.age.Round(time.Millisecond), gormx.Stack(e.stack[:]).Place())
}

func (e blockedError) Unwrap() error { return e.error }

// withBlocker adds to err the pool's oldest holder that keeps l out, if there is one.
func (a *Attempt) withBlocker(l lock.Lock, err error) error {
	found := blockedError{error: err, age: -1}
	for known, open := range a.holders.Range {
		h := known.(*Holder)
		if since, blocks := h.blocks(l); blocks && h != a.asker && time.Since(since) > found.age && open.(func() bool)() {
			found.stack, found.age = h.stack, time.Since(since)
		}
	}
	if found.age < 0 {
		return err
	}
	return found
}

func (h *Holder) blocks(l lock.Lock) (since time.Time, _ bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	e := h.Pool.Engine
	g, held := h.grants[l.Key]
	return h.since, h.id != 0 && (held && !e.Effective(g.Mode).Compatible(e.Effective(l.Mode)) || h.Pool.oneLock(h.owner))
}

// Place is the code that took h's first lock.
func (h *Holder) Place() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return gormx.Stack(h.stack[:]).Place()
}
