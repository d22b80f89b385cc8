// Package queue keeps callers that wait for a busy name out of the connection
// pool. It only admits: the database alone grants.
//
// A request joins the line for each of its names, in order. At most two requests
// of a line may wait for its name at the server. Others can be admitted to probe,
// that is, to ask for the name without waiting. After a refusal they queue again.
//
// The queue cannot see which name holds a request up at the server. So it keeps a
// caller queued for good only behind a holder, or behind a request that is known to
// have reached the name. Any other line that stands still sends probes.
package queue

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Queue is the local queue of one connection pool.
type Queue struct {
	effective func(lock.Mode) lock.Mode
	serial    bool

	mu       sync.Mutex
	lines    map[lock.Key]*line
	arrivals uint64
	// semaphores are those that callers wait for.
	semaphores map[lock.Key]*semaphore
	// freedSlots are those that were freed within the last SlotRest.
	freedSlots map[lock.Key]*slotUse
}

// New returns a queue for an engine that takes the effective mode for each
// requested one. A serial queue treats all names as one and admits one caller at
// a time.
func New(effective func(lock.Mode) lock.Mode, serial bool) *Queue {
	return &Queue{effective: effective, serial: serial, lines: map[lock.Key]*line{},
		semaphores: map[lock.Key]*semaphore{}, freedSlots: map[lock.Key]*slotUse{}}
}

// Ticket is one request's entries in the queue. A nil ticket has none.
type Ticket struct {
	queue   *Queue
	entries []entry
	queued  bool
}

// Blocked names the lock, by its index, for which Enter gave up.
type Blocked struct{ At int }

// Enter waits until the request is admitted for each of the sorted locks, and sets
// NoWait on those that it may only probe. It gives up after wait, or when ctx ends.
// With no wait it gives up only on a name that a caller in this queue holds.
func (q *Queue) Enter(ctx context.Context, locks []lock.Lock, wait time.Duration) (*Ticket, *Blocked) {
	if q.serial {
		locks = []lock.Lock{{}}
	}
	t := &Ticket{queue: q, entries: make([]entry, len(locks))}
	now := time.Now()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.arrivals++
	for i, l := range locks {
		t.entries[i] = entry{mode: q.effective(l.Mode), since: now, arrival: q.arrivals, first: i == 0, only: len(locks) == 1}
	}
	return t.advance(ctx, locks, wait, 0)
}

// Requeue is Enter again, after the probe of locks[refused] failed. The request keeps
// its turn for that name and the earlier ones.
func (t *Ticket) Requeue(ctx context.Context, locks []lock.Lock, wait time.Duration, refused int) (*Ticket, *Blocked) {
	t.queue.mu.Lock()
	defer t.queue.mu.Unlock()
	t.leave(refused + 1)
	e := &t.entries[refused]
	e.refused, e.line.busy = true, true
	if e.state != waiting { // else it got a place at the server in the meantime
		e.line.move(e, queued)
	}
	e.line.admit()
	return t.advance(ctx, locks, wait, refused)
}

// advance takes t through the lines of locks[from:]. The caller holds the queue's mutex.
func (t *Ticket) advance(ctx context.Context, locks []lock.Lock, wait time.Duration, from int) (*Ticket, *Blocked) {
	start := time.Now()
	for i := from; i < len(locks); i++ {
		e := &t.entries[i]
		if e.state == outside && !t.queue.join(ctx, e, locks[i].Key, wait) || !t.await(ctx, e, start, wait) {
			t.leave(0)
			return nil, &Blocked{At: i}
		}
	}
	for i := range locks {
		locks[i].NoWait = t.entries[i].state != waiting
	}
	return t, nil
}

// await reports whether e is admitted in time. It unlocks the queue's mutex while it waits.
func (t *Ticket) await(ctx context.Context, e *entry, start time.Time, wait time.Duration) bool {
	if e.state != queued {
		return true
	}
	t.queued = true
	t.queue.mu.Unlock()
	defer t.queue.mu.Lock()
	var expired <-chan time.Time
	if wait != lock.Forever {
		expired = time.After(wait - time.Since(start))
	}
	select {
	case <-e.admitted:
		return true
	case <-expired:
	case <-ctx.Done():
	}
	return false
}

// join puts e in the line for key. It reports false if e would have to wait and may not.
func (q *Queue) join(ctx context.Context, e *entry, key lock.Key, wait time.Duration) bool {
	l := q.add(e, key)
	switch {
	case wait == 0 && !l.granted.allow(e.mode):
		return false
	case wait == 0 && q.serial:
		l.move(e, probing)
	case wait == 0:
		l.move(e, trying)
	case l.queued.modes()&behind(e.mode) == 0:
		l.move(e, l.admission(e))
	default:
		l.move(e, queued)
	}
	if e.state == queued && !e.refused && endsSoon(ctx, wait) {
		l.probe()
	}
	l.schedule(false)
	return true
}

// add counts e among the entries for key.
func (q *Queue) add(e *entry, key lock.Key) *line {
	l := q.lines[key]
	if l == nil {
		l = &line{key: key, serial: q.serial, mu: &q.mu}
		q.lines[key] = l
	}
	e.line = l
	l.entries++
	return l
}

// endsSoon reports whether a caller may give up before its line's next probe is answered.
func endsSoon(ctx context.Context, wait time.Duration) bool {
	const soon = 2 * probeInterval
	deadline, ok := ctx.Deadline()
	return wait != lock.Forever && wait < soon || ok && time.Until(deadline) < soon
}

// Granted tells the queue that the server granted all of t's locks. Nobody
// waits at the server behind lasting ones, whose work may need the pool's last
// connection.
func (t *Ticket) Granted(lasting bool) {
	if t == nil {
		return
	}
	t.queue.mu.Lock()
	defer t.queue.mu.Unlock()
	for i := range t.entries {
		e := &t.entries[i]
		e.lasting, e.line.busy = lasting, false
		e.line.move(e, granted)
		e.line.admit()
	}
}

// Free returns those of the candidates that no caller in this queue holds in a conflicting mode.
func (q *Queue) Free(candidates []lock.Lock) []lock.Lock {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(candidates), func(c lock.Lock) bool {
		l := q.lines[c.Key]
		return l != nil && !l.granted.allow(q.effective(c.Mode))
	})
}

// Hold returns a ticket for locks that were granted without one. Call Granted on it.
func (q *Queue) Hold(locks []lock.Lock) *Ticket {
	t := &Ticket{queue: q, entries: make([]entry, len(locks))}
	q.mu.Lock()
	defer q.mu.Unlock()
	for i, l := range locks {
		t.entries[i].mode = q.effective(l.Mode)
		q.add(&t.entries[i], l.Key)
	}
	return t
}

// Queued reports whether t had to wait in the queue.
func (t *Ticket) Queued() bool { return t != nil && t.queued }

// Leave removes t from the queue. Later calls do nothing.
func (t *Ticket) Leave() {
	if t == nil {
		return
	}
	t.queue.mu.Lock()
	defer t.queue.mu.Unlock()
	t.leave(0)
}

// leave removes t.entries[from:] from their lines.
func (t *Ticket) leave(from int) {
	for i := from; i < len(t.entries); i++ {
		e := &t.entries[i]
		l := e.line
		if l == nil {
			continue
		}
		l.move(e, outside)
		e.line = nil
		l.admit()
		l.entries--
		if l.entries == 0 {
			delete(t.queue.lines, l.key)
		}
	}
}

// Waiter is a caller that holds no connection yet.
type Waiter struct {
	Mode  lock.Mode
	Since time.Time
}

// Waiters lists those queued for key, first to last, and then those that wait for one of its slots.
func (q *Queue) Waiters(key lock.Key) []Waiter {
	if q.serial {
		key = lock.Key{}
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	var waiters []Waiter
	if l := q.lines[key]; l != nil {
		for element := l.queue.Front(); element != nil; element = element.Next() {
			e := element.Value.(*entry)
			waiters = append(waiters, Waiter{Mode: e.mode, Since: e.since})
		}
	}
	if s := q.semaphores[key]; s != nil {
		for w := range s.waiters {
			if w.paused {
				waiters = append(waiters, Waiter{Mode: lock.Exclusive, Since: w.since})
			}
		}
	}
	return waiters
}
