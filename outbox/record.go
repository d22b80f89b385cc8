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
	var delivered, skipped []leased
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
	if err := d.store.markDelivered(ctx, delivered); err != nil {
		return fmt.Errorf("mark delivered: %w", err)
	}
	d.forget(delivered...)
	for _, m := range delivered {
		d.noteDelivered(m)
	}
	d.lapWanted = d.lapWanted || len(skipped)+len(failed) > 0
	if err := d.store.handBack(ctx, skipped); err != nil {
		return fmt.Errorf("hand back: %w", err)
	}
	d.forget(skipped...)
	for _, o := range failed {
		if err := d.recordFailure(ctx, o); err != nil {
			return fmt.Errorf("mark failed: %w", err)
		}
		d.forget(o.leased)
	}
	return nil
}

func (d *dispatcher) recordFailure(ctx context.Context, o outcome) (err error) {
	attempt, last, dead := o.attempts+1, d.maxAttempts, false
	if o.advice != nil && o.advice.permanent {
		last = attempt
	}
	switch {
	case attempt >= last:
		dead, err = d.store.markDead(ctx, o.leased, o.err)
	case o.advice != nil:
		err = d.store.markFailed(ctx, o.leased, o.err, o.advice.delay)
	default:
		err = d.store.markFailed(ctx, o.leased, o.err, d.backoff.Delay(attempt))
	}
	if err != nil {
		return err
	}
	if dead && d.hooks.Dead != nil {
		d.callBack(ctx, func() { d.hooks.Dead(ctx, d.table, o.ID) })
	}
	d.report(ctx, fmt.Errorf("message %s: attempt %d of %d: %w", o.ID, attempt, last, o.err))
	return nil
}

func (d *dispatcher) forget(msgs ...leased) {
	for _, m := range msgs {
		delete(d.held, m.seq)
		delete(d.followers, m.seq)
	}
}
