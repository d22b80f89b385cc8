package outbox

import (
	"context"
	"fmt"
	"slices"
)

// collect takes the outcomes that have arrived.
func (d *dispatcher) collect() {
	for range len(d.outcomes) {
		d.finished = append(d.finished, <-d.outcomes)
	}
}

func (d *dispatcher) dropRecorded() {
	d.finished = slices.DeleteFunc(d.finished, func(o outcome) bool { return !d.held[o.seq] })
}

// record stores the collected outcomes. Those that it cannot store stay for the next call.
func (d *dispatcher) record(ctx context.Context) error {
	defer d.dropRecorded()
	delivered := make([]leased, 0, len(d.finished))
	var skipped []leased
	var failed []outcome
	for _, o := range d.finished {
		switch {
		case o.skipped:
			skipped = append(skipped, o.leased)
		case o.err == nil:
			delivered = append(delivered, o.leased)
		default:
			failed = append(failed, o)
		}
	}
	result, err := d.store.markDelivered(ctx, delivered)
	if err != nil {
		return fmt.Errorf("mark delivered: %w", err)
	}
	for _, m := range d.forget(result, delivered...) {
		d.noteDelivered(m)
	}
	if result, err = d.store.handBack(ctx, skipped); err != nil {
		return fmt.Errorf("hand back: %w", err)
	}
	undelivered := len(d.forget(result, skipped...))
	for _, o := range failed {
		if result, err = d.recordFailure(ctx, o); err != nil {
			return fmt.Errorf("mark failed: %w", err)
		}
		undelivered += len(d.forget(result, o.leased))
	}
	d.lapWanted = d.lapWanted || undelivered > 0
	return nil
}

func (d *dispatcher) recordFailure(ctx context.Context, o outcome) (result settlement, err error) {
	attempt, last := o.attempts+1, d.maxAttempts
	if o.advice != nil && o.advice.permanent {
		last = attempt
	}
	switch {
	case attempt >= last:
		result, err = d.store.markDead(ctx, o.leased, o.err)
	case o.advice != nil:
		result, err = d.store.markFailed(ctx, o.leased, o.err, o.advice.delay)
	default:
		result, err = d.store.markFailed(ctx, o.leased, o.err, d.backoff.Delay(attempt))
	}
	if err != nil || len(result.locked) > 0 {
		return result, err
	}
	if attempt >= last && result.ended > 0 && d.hooks.Dead != nil {
		d.callBack(ctx, func() { d.hooks.Dead(ctx, d.table, o.ID) })
	}
	d.report(ctx, fmt.Errorf("message %s: attempt %d of %d: %w", o.ID, attempt, last, o.err))
	return result, nil
}

// forget lets go of those of msgs that were not locked, and returns them.
func (d *dispatcher) forget(result settlement, msgs ...leased) []leased {
	msgs = slices.DeleteFunc(msgs, func(m leased) bool { return slices.Contains(result.locked, m.seq) })
	for _, m := range msgs {
		delete(d.held, m.seq)
		delete(d.followers, m.seq)
	}
	return msgs
}
