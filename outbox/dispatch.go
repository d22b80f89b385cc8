package outbox

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"
)

const (
	// stepTimeout gets a relay off a connection that has gone silent.
	stepTimeout = 30 * time.Second
	// linger is how long a free worker waits for the others, so that one statement serves many.
	linger = 5 * time.Millisecond
	// lockedPause is the time until another try to record an outcome whose row was locked.
	lockedPause = 20 * time.Millisecond
	// maxClaim is a batch of keys and a batch of messages without one.
	maxClaim = 2 * batchSize
)

// dispatcher is the state of one Run. It alone talks to the database, and feeds the workers.
//
// It claims only the head of a key. A key's next message becomes its head when the last is
// marked delivered, which keeps the order.
type dispatcher struct {
	*Relay
	store *store
	hooks Hooks
	// stop ends the Run. fatal is the first panic of a callback.
	stop  context.CancelFunc
	fatal atomic.Pointer[panicked]
	// The channels have room for all that can be held, so no send blocks. urgent is for the one
	// suspect that is being retried: behind the queue, each suspect would wait for a whole batch.
	queue, urgent chan leased
	outcomes      chan outcome

	// held has the seq of each message from its claim until its outcome is recorded.
	held     map[int64]bool
	finished []outcome
	// followers are the messages that were read ahead, by the seq of the held one before them.
	followers map[int64][]leased
	scanner
	takeovers
}

func newDispatcher(r *Relay, s *store) *dispatcher {
	room := r.concurrency + maxClaim + batchSize
	return &dispatcher{
		Relay:     r,
		store:     s,
		hooks:     hooksOf(s.db),
		queue:     make(chan leased, room),
		urgent:    make(chan leased, 1),
		outcomes:  make(chan outcome, room),
		held:      map[int64]bool{},
		followers: map[int64][]leased{},
	}
}

// step records what has finished, and claims more if a worker is free. It returns how long the
// next step can wait.
func (d *dispatcher) step(ctx context.Context) (pause time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	d.collect()
	free := d.hungry() // before followers are queued, or their keys could keep every other waiting
	if !d.exclusive() {
		if err := d.claimFollowers(ctx); err != nil {
			return 0, fmt.Errorf("mark delivered: %w", err)
		}
	}
	if err := d.record(ctx); err != nil {
		return 0, err
	}
	if err := d.takeOver(ctx); err != nil {
		return 0, fmt.Errorf("take over: %w", err)
	}
	if !free || d.exclusive() {
		return d.poll, nil
	}
	if pause := d.untilScan(); pause > 0 {
		return pause, nil
	}
	return d.claim(ctx)
}

// claim queues the next messages that are due.
func (d *dispatcher) claim(ctx context.Context) (pause time.Duration, err error) {
	if !d.store.inspected {
		if err := d.store.inspect(ctx); err != nil {
			return 0, fmt.Errorf("poll: %w", err)
		}
	}
	busy := len(d.recent) > 0
	candidates, err := d.scan(ctx)
	if err != nil {
		return 0, fmt.Errorf("poll: %w", err)
	}
	if len(candidates) == 0 {
		return d.untilScan(), nil
	}
	msgs, err := d.store.lease(ctx, candidates, d.lease)
	if err != nil {
		return 0, fmt.Errorf("claim: %w", err)
	}
	d.enqueue(ctx, d.queue, msgs)
	pause = max(d.untilScan(), linger)
	if len(msgs) < len(candidates) {
		suspects, err := d.store.findSuspects(ctx, candidates)
		if err != nil {
			return 0, fmt.Errorf("claim: %w", err)
		}
		if suspects = slices.DeleteFunc(suspects, func(m leased) bool { return d.held[m.seq] }); len(suspects) > 0 {
			d.suspects, pause = append(d.suspects, suspects...), 0
		}
	}
	if busy {
		if err := d.readAhead(ctx, msgs); err != nil {
			return 0, fmt.Errorf("read ahead: %w", err)
		}
	}
	return pause, nil
}

// enqueue gives the messages of one claim to the workers.
func (d *dispatcher) enqueue(ctx context.Context, queue chan<- leased, msgs []leased) {
	for _, m := range msgs {
		d.held[m.seq] = true
		queue <- m
	}
	if len(msgs) > 0 && d.tooLate(msgs[0]) {
		d.report(ctx, fmt.Errorf("a claim took %v, which is over half of Lease(%v), so its messages go back undelivered; set a longer Lease",
			time.Since(msgs[0].since).Round(time.Millisecond), d.lease))
	}
}

// unfinished counts the messages that are queued or being delivered.
func (d *dispatcher) unfinished() int { return len(d.held) - len(d.finished) }

func (d *dispatcher) hungry() bool { return d.unfinished() < d.concurrency }

// wait gathers outcomes until the next step is worth its round trips.
func (d *dispatcher) wait(ctx context.Context, pause time.Duration) {
	if d.unfinished() >= d.concurrency {
		pause = d.poll // nothing can be claimed before an outcome arrives
	}
	if len(d.finished) > 0 {
		pause = min(pause, lockedPause)
	}
	deadline := time.Now().Add(pause)
	timer := time.NewTimer(pause)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
			return
		case <-d.wake:
			if d.lapWanted = true; d.hungry() {
				return
			}
			continue
		case o := <-d.outcomes:
			d.finished = append(d.finished, o)
		}
		if d.unfinished() == 0 {
			return
		}
		patience := d.lease / 20 // half of what a delivery leaves of its lease
		if d.hungry() || d.retryFinished() {
			patience = linger
		}
		if sooner := time.Now().Add(patience); sooner.Before(deadline) {
			deadline = sooner
			timer.Reset(patience)
		}
	}
}

// finish records the last outcomes as they arrive: kept for the slowest handler, they could
// outlast their leases.
func (d *dispatcher) finish(ctx context.Context) {
	for len(d.held) > 0 {
		if len(d.finished) == 0 {
			d.finished = append(d.finished, <-d.outcomes)
		}
		if !d.insist(ctx) {
			return
		}
	}
}

// insist tries to record for up to stopGrace, and reports whether the database works. It gives up
// the outcomes whose rows stay locked.
func (d *dispatcher) insist(ctx context.Context) bool {
	grace, cancel := context.WithTimeout(ctx, stopGrace)
	defer cancel()
	var err error
	for failures := 1; grace.Err() == nil; failures++ {
		d.collect()
		if err = d.record(grace); err != nil {
			d.report(ctx, err)
		} else if len(d.finished) == 0 {
			return true
		}
		rest(grace, failures)
	}
	if err != nil {
		return false
	}
	for _, o := range d.finished {
		d.report(ctx, fmt.Errorf("message %s: its result is not recorded, because another transaction has locked its row; it may be delivered again", o.ID))
		delete(d.held, o.seq)
	}
	d.finished = nil
	return true
}
