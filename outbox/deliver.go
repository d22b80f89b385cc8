package outbox

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"
)

// outcome is what became of a claimed message.
type outcome struct {
	leased
	// skipped means that the message was not tried, or was interrupted by the relay's stop.
	skipped bool
	err     error
}

// work delivers until the queue is closed and empty.
func (d *dispatcher) work(ctx context.Context) {
	for m, ok := d.next(); ok; m, ok = d.next() {
		o := outcome{leased: m, skipped: true}
		if ctx.Err() == nil && !d.tooLate(m) {
			o.err = d.try(ctx, m)
			o.skipped = o.err != nil && ctx.Err() != nil
		}
		o.Payload = nil
		d.outcomes <- o
	}
}

// next waits for a message, and prefers an urgent one.
func (d *dispatcher) next() (m leased, ok bool) {
	select {
	case m = <-d.urgent:
		return m, true
	default:
	}
	select {
	case m, ok = <-d.urgent:
	case m, ok = <-d.queue:
	}
	return m, ok
}

// tooLate reports whether too little of m's lease is left to start its delivery.
func (r *Relay) tooLate(m leased) bool { return time.Since(m.since) >= r.lease/2 }

var errNoReturn = errors.New("the handler ignored its context for a whole lease, and was left running")

// try calls the handler, on a goroutine of its own so that no worker is lost to runtime.Goexit,
// or to a handler that never returns.
func (d *dispatcher) try(ctx context.Context, m leased) error {
	// The last tenth of the lease is for recording the outcome.
	ctx, cancel := context.WithDeadline(ctx, m.since.Add(d.lease-d.lease/10))
	defer cancel()
	done := make(chan error, 1)
	var result error
	go catch(func() { result = d.deliver(ctx, m.Message) }, func(p *panicked) {
		if p != nil {
			result = p
		}
		done <- result
	})
	overdue := time.NewTimer(d.lease - time.Since(m.since))
	defer overdue.Stop()
	select {
	case err := <-done:
		return err
	case <-overdue.C:
	}
	d.report(ctx, fmt.Errorf("message %s: the handler has not returned by the end of Lease(%v); it must return when its context ends", m.ID, d.lease))
	// Meanwhile the handler may still succeed, or another relay may take the message over.
	overdue.Reset(d.lease)
	select {
	case err := <-done:
		return err
	case <-overdue.C:
		return errNoReturn
	}
}

// panicked is how a function of the user's ended without returning.
type panicked struct {
	value any
	stack []byte
}

func (p *panicked) Error() string { return fmt.Sprintf("panic: %v\n%s", p.value, p.stack) }

// catch calls fn, and then done with nil if fn returned. It needs a goroutine of its own.
func catch(fn func(), done func(*panicked)) {
	returned := false
	defer func() {
		if returned {
			done(nil)
		} else if value := recover(); value != nil {
			done(&panicked{value, debug.Stack()})
		} else {
			done(&panicked{"runtime.Goexit was called", debug.Stack()})
		}
	}()
	fn()
	returned = true
}
