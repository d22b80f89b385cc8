package outbox

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// outcome is what became of a claimed message.
type outcome struct {
	leased
	// skipped means that the message was not tried, or was interrupted by the relay's stop.
	skipped bool
	err     error
	// advice is set if err came from Permanent or RetryAfter.
	advice *advice
}

// work delivers until the queue is closed and empty.
func (d *dispatcher) work(ctx context.Context) {
	for m, ok := d.next(); ok; m, ok = d.next() {
		o := outcome{leased: m, skipped: true}
		if ctx.Err() == nil && !d.tooLate(m) {
			o = d.try(ctx, m)
			o.skipped = o.err != nil && ctx.Err() != nil
		}
		o.Payload, o.headers = nil, nil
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

// try makes one attempt at m.
func (d *dispatcher) try(ctx context.Context, m leased) outcome {
	// The last tenth of the lease is for recording the outcome.
	ctx, cancel := context.WithDeadline(ctx, m.since.Add(d.lease-d.lease/10))
	defer cancel()
	ctx, err := m.withDelivery(ctx)
	if err != nil {
		return outcome{leased: m, err: err}
	}
	var done func(error)
	if d.hooks.Deliver != nil {
		d.callBack(ctx, func() { ctx, done = d.hooks.Deliver(ctx, d.table, m.Message) })
	}
	o := d.handle(ctx, m)
	if done != nil {
		d.callBack(ctx, func() { done(o.err) })
	}
	return o
}

// handle calls the handler, on a goroutine of its own so that no worker is lost to runtime.Goexit,
// or to a handler that never returns.
func (d *dispatcher) handle(ctx context.Context, m leased) outcome {
	result, done := outcome{leased: m}, make(chan outcome, 1)
	go catch(func() {
		result.err = d.deliver(ctx, m.Message)
		errors.As(result.err, &result.advice) // here, as the error's Unwrap may panic too
	}, func(p *panicked) {
		if p != nil {
			result.err = p
		}
		done <- result
	})
	overdue := time.NewTimer(d.lease - time.Since(m.since))
	defer overdue.Stop()
	select {
	case o := <-done:
		return o
	case <-overdue.C:
	}
	d.report(ctx, fmt.Errorf("message %s: the handler has not returned by the end of Lease(%v); it must return when its context ends", m.ID, d.lease))
	// Meanwhile the handler may still succeed, or another relay may take the message over.
	overdue.Reset(d.lease)
	select {
	case o := <-done:
		return o
	case <-overdue.C:
		return outcome{leased: m, err: errNoReturn}
	}
}
