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
	verdict
}

// verdict is how an attempt ended. It is apart from the message because each delivery allocates one.
type verdict struct {
	err error
	// advice is set if err came from Permanent or RetryAfter.
	advice *advice
}

// work delivers until the queue is closed and empty.
func (d *dispatcher) work(ctx context.Context) {
	for m, ok := d.next(); ok; m, ok = d.next() {
		o := outcome{leased: m, skipped: true}
		if ctx.Err() == nil && !d.tooLate(m) {
			o.verdict = d.try(ctx, m)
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
func (d *dispatcher) try(ctx context.Context, m leased) verdict {
	// The last tenth of the lease is for recording the outcome.
	ctx, cancel := context.WithDeadline(ctx, m.since.Add(d.lease-d.lease/10))
	defer cancel()
	ctx, err := m.withDelivery(ctx)
	switch {
	case err != nil:
		return verdict{err: err}
	case d.hooks.Deliver != nil:
		return d.handleInHook(ctx, m.Message, m.since)
	default:
		return d.handle(ctx, m.Message, m.since)
	}
}

// handleInHook is apart from try so that only a relay with a hook allocates what its closures share.
func (d *dispatcher) handleInHook(ctx context.Context, m Message, since time.Time) verdict {
	var done func(error)
	d.callBack(ctx, func() { ctx, done = d.hooks.Deliver(ctx, d.table, m) })
	v := d.handle(ctx, m, since)
	if done != nil {
		d.callBack(ctx, func() { done(v.err) })
	}
	return v
}

// handle calls the handler, on a goroutine of its own so that no worker is lost to runtime.Goexit,
// or to a handler that never returns. since is when the lease began.
func (d *dispatcher) handle(ctx context.Context, m Message, since time.Time) verdict {
	done := make(chan verdict, 1)
	go func() {
		var v verdict
		catch(func() {
			v.err = d.deliver(ctx, m)
			v.advice = adviceOf(v.err) // here, as the error's Unwrap may panic too
		}, func(p *panicked) {
			if p != nil {
				v.err = p
			}
			done <- v
		})
	}()
	overdue := time.NewTimer(d.lease - time.Since(since))
	defer overdue.Stop()
	select {
	case v := <-done:
		return v
	case <-overdue.C:
	}
	d.report(ctx, fmt.Errorf("message %s: the handler has not returned by the end of Lease(%v); it must return when its context ends", m.ID, d.lease))
	// Meanwhile the handler may still succeed, or another relay may take the message over.
	overdue.Reset(d.lease)
	select {
	case v := <-done:
		return v
	case <-overdue.C:
		return verdict{err: errNoReturn}
	}
}

func adviceOf(err error) *advice {
	if err == nil {
		return nil
	}
	var found *advice
	errors.As(err, &found)
	return found
}
