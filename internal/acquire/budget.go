package acquire

import (
	"context"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

const (
	// minPoolWait lets a request whose time is all but spent take an idle connection.
	minPoolWait = 25 * time.Millisecond
	// serverGrace is how long past its wait a server may answer. MySQL may overshoot by a second.
	serverGrace = 1500 * time.Millisecond
	// deadlineMargin is how much earlier than the context a wait at the server ends, at most.
	deadlineMargin = 50 * time.Millisecond
)

// Budget is the two clocks: the context bounds the whole operation, and the timeout the acquisition.
type Budget struct {
	Ctx     context.Context
	timeout time.Duration
	started time.Time
}

// NewBudget starts the timeout now.
func NewBudget(ctx context.Context, timeout time.Duration) Budget {
	return Budget{Ctx: ctx, timeout: timeout, started: time.Now()}
}

// Resumed returns the budget as it was when so much of it had been spent.
func (b Budget) Resumed(spent time.Duration) Budget {
	b.started = time.Now().Add(-spent)
	return b
}

// Spent is the time since the budget started.
func (b Budget) Spent() time.Duration { return time.Since(b.started) }

// Left is what remains of the timeout. It may be lock.Forever.
func (b Budget) Left() time.Duration {
	if b.timeout <= 0 {
		return b.timeout
	}
	return max(b.timeout-b.Spent(), 0)
}

// within bounds a step by d, unless the timeout leaves that to the context.
func (b Budget) within(d time.Duration) (context.Context, context.CancelFunc) {
	if b.timeout <= 0 || d < 0 { // d overflowed
		return b.Ctx, func() {}
	}
	return context.WithTimeout(b.Ctx, d)
}

// PoolContext bounds the wait for a connection.
func (b Budget) PoolContext() (context.Context, context.CancelFunc) {
	return b.within(max(b.Left(), minPoolWait))
}

// ServerContext ends well after the server should have answered, as its end costs the connection.
func (b Budget) ServerContext() (context.Context, context.CancelFunc) {
	if b.timeout == 0 {
		return context.WithTimeout(b.Ctx, lock.CleanupTimeout)
	}
	return b.within(b.Left() + serverGrace)
}

// ServerWait is how long the server may wait. It stays a little inside the context's deadline, so
// that the server ends the wait and the connection survives.
func (b Budget) ServerWait() time.Duration {
	wait := b.Left()
	if until, first := b.untilDeadline(); first {
		return max(until-min(until/5, deadlineMargin), time.Millisecond)
	}
	return wait
}

// untilDeadline returns what remains of the context, and whether that ends before the timeout.
func (b Budget) untilDeadline() (until time.Duration, first bool) {
	deadline, ok := b.Ctx.Deadline()
	until, left := time.Until(deadline), b.Left()
	return until, ok && left != 0 && (left == lock.Forever || until < left)
}

// endedByDeadline reports whether a wait that the server has just ended was cut short by ServerWait.
func (b Budget) endedByDeadline() bool {
	until, first := b.untilDeadline()
	return first && until <= deadlineMargin
}
