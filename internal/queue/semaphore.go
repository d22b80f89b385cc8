package queue

import (
	"context"
	"iter"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// No server can wait for the first of several names, so a caller that wants any slot of a
// semaphore asks again and again. Callers take turns at that, in the order of their arrival.

type semaphore struct {
	waiters map[*SlotWaiter]bool
	// turns has, for each number of slots, room for the one waiter that asks.
	turns map[int]chan struct{}
	// freed is closed, and replaced, when a holder in this process releases a slot.
	freed chan struct{}
}

// SlotWaiter is a caller that wants a slot.
type SlotWaiter struct {
	queue     *Queue
	key       lock.Key
	semaphore *semaphore
	since     time.Time
	turn      chan struct{}
	hasTurn   bool
	freed     <-chan struct{}
	paused    bool // guarded by the queue's mutex
}

// WaitForSlot registers a caller until its Leave. One that may not queue always has its turn.
func (q *Queue) WaitForSlot(key lock.Key, slots int, mayQueue bool) *SlotWaiter {
	q.mu.Lock()
	defer q.mu.Unlock()
	s := q.semaphores[key]
	if s == nil {
		s = &semaphore{waiters: map[*SlotWaiter]bool{}, turns: map[int]chan struct{}{}, freed: make(chan struct{})}
		q.semaphores[key] = s
	}
	w := &SlotWaiter{queue: q, key: key, semaphore: s, since: time.Now(), turn: make(chan struct{}, 1), freed: s.freed}
	if mayQueue && s.turns[slots] != nil {
		w.turn = s.turns[slots]
	} else if mayQueue {
		s.turns[slots] = w.turn
	}
	s.waiters[w] = true
	return w
}

// OthersWait reports whether an earlier caller has found every slot taken, and still waits.
func (w *SlotWaiter) OthersWait() bool { return len(w.turn) > 0 }

// Pause reports true when w should ask: at its turn, and from then on when a slot is freed in this
// process or the interval is over. It gives up after wait, or when ctx ends.
func (w *SlotWaiter) Pause(ctx context.Context, interval, wait time.Duration) bool {
	w.setPaused(true)
	defer w.setPaused(false)
	var expired <-chan time.Time
	if wait != lock.Forever {
		expired = time.After(wait)
	}
	turn, freed, due := w.turn, w.freed, time.After(interval)
	if w.hasTurn {
		turn = nil
	} else {
		freed, due = nil, nil
	}
	select {
	case turn <- struct{}{}:
		w.hasTurn = true
	case <-freed:
	case <-due:
	case <-expired:
		return false
	case <-ctx.Done():
		return false
	}
	return true
}

func (w *SlotWaiter) setPaused(paused bool) {
	w.queue.mu.Lock()
	defer w.queue.mu.Unlock()
	w.paused = paused
	if !paused {
		w.freed = w.semaphore.freed // before it asks, so that it misses no release
	}
}

// Leave passes the turn on.
func (w *SlotWaiter) Leave() {
	if w.hasTurn {
		<-w.turn
	}
	w.queue.mu.Lock()
	defer w.queue.mu.Unlock()
	delete(w.semaphore.waiters, w)
	if len(w.semaphore.waiters) == 0 {
		delete(w.queue.semaphores, w.key)
	}
}

// Freed wakes those who wait for a semaphore of which one of keys is a slot.
func (q *Queue) Freed(keys iter.Seq[lock.Key]) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.semaphores) == 0 {
		return
	}
	for key := range keys {
		q.wake(key)
	}
}

func (q *Queue) wake(slot lock.Key) {
	if s := q.semaphores[slot.Semaphore()]; s != nil {
		close(s.freed)
		s.freed = make(chan struct{})
	}
}
