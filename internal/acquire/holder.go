package acquire

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/queue"
)

// Holder is this process's record of what a transaction or a session lock was granted.
// A rollback to a savepoint may have freed some of it; only the server knows.
type Holder struct {
	Pool   *Pool
	owner  engine.Owner
	ticket *queue.Ticket
	shown  engine.Shown

	mu      sync.Mutex
	grants  map[lock.Key]Grant
	highest lock.Key
	// asking is the request that is at the server, since asked.
	asking []lock.Lock
	asked  time.Time

	// These are set at the first grant.
	id        uint64
	since     time.Time
	stack     stack
	ctx       context.Context
	observers []Observer
}

// Grant is how a name is held.
type Grant struct {
	Mode lock.Mode
	// Acquired counts the Acquire calls that Release can undo.
	Acquired int
	// Protects is set if a function or statement relies on the lock, which must then stay.
	Protects bool
	// stale is set while every request for the lock has allowed a stale snapshot.
	stale bool
	// slotSince is set for a semaphore's slot: see [queue.Queue.SlotTaken].
	slotSince time.Time
}

// NewHolder lists a holder in the attempt's pool until its End. open says whether its locks
// can still be held, as the end of a caller's transaction is seen late.
func NewHolder(a *Attempt, open func() bool) *Holder {
	h := &Holder{Pool: a.Pool, owner: a.Owner}
	a.holders.Store(h, open)
	return h
}

// Waiting has Inspect list h as a waiter for locks, until done.
func (h *Holder) Waiting(locks []lock.Lock) (done func()) {
	h.setAsking(slices.Clone(locks))
	return func() { h.setAsking(nil) }
}

func (h *Holder) setAsking(locks []lock.Lock) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.asking, h.asked = locks, time.Now()
}

// Add notes that the attempt was granted locks, and reports whether any is new to h, or has so far
// been held only with a stale snapshot.
func (h *Holder) Add(a *Attempt, locks []lock.Lock) (anyNew bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.grants == nil {
		h.grants = make(map[lock.Key]Grant, len(locks))
	}
	for _, l := range locks {
		g, held := h.grants[l.Key]
		if !held {
			g.Mode, g.stale = l.Mode, true
		}
		if !held && a.Semaphore.Slots > 1 && a.Picks() && !l.IsCompanion() {
			g.slotSince = a.queue().SlotTaken(l.Key)
		}
		anyNew = anyNew || g.stale
		g.stale = g.stale && a.AllowStale
		g.Mode = g.Mode.Combine(l.Mode)
		if a.Releasable {
			g.Acquired++
		} else {
			g.Protects = true
		}
		h.grants[l.Key] = g
		h.raiseHighest(l.Key)
	}
	return anyNew
}

// raiseHighest leaves out companions, which are outside the order: Fence may come at any point.
func (h *Holder) raiseHighest(key lock.Key) {
	if key.Compare(h.highest) > 0 && !key.IsCompanion() {
		h.highest = key
	}
}

var lastHolderID atomic.Uint64

// EmitHold tells the observers of h's first grant.
func (h *Holder) EmitHold(a *Attempt, granted Result) {
	h.mu.Lock()
	first := h.id == 0 && len(a.Locks) > 0
	if first {
		h.id, h.since, h.ctx, h.observers = lastHolderID.Add(1), time.Now(), a.Ctx, a.Observers
		h.stack.capture()
	}
	id := h.id
	h.mu.Unlock()
	if first && a.limit > 0 {
		a.EmitFor(Event{Kind: EventHold, Holder: id, Locks: lock.Normalize(slices.Clone(granted.Taken))})
	} else if first {
		a.Emit(Event{Kind: EventHold, Holder: id})
	}
}

// Released notes that one Acquire of key was undone.
func (h *Holder) Released(key lock.Key) {
	h.mu.Lock()
	defer h.mu.Unlock()
	g := h.grants[key]
	g.Acquired--
	if g.Acquired > 0 || g.Protects {
		h.grants[key] = g
		return
	}
	delete(h.grants, key)
	h.highest = lock.Key{}
	for held := range h.grants {
		h.raiseHighest(held)
	}
	h.freed(map[lock.Key]Grant{key: g})
}

// freed tells those who wait for a slot.
func (h *Holder) freed(grants map[lock.Key]Grant) {
	q := h.Pool.queues[h.owner]
	for key, g := range grants {
		if !g.slotSince.IsZero() {
			q.SlotFreed(key, g.slotSince)
		}
	}
	q.Freed(maps.Keys(grants))
}

// Holds reports whether key was granted.
func (h *Holder) Holds(key lock.Key) bool {
	_, held := h.Grant(key)
	return held
}

// Grant returns how key is held, if it is.
func (h *Holder) Grant(key lock.Key) (Grant, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	g, held := h.grants[key]
	return g, held
}

// Compare returns those of locks that h does not hold, the number of names that it would hold
// with them, and why taking them could deadlock, if it could.
func (h *Holder) Compare(locks []lock.Lock) (added []lock.Lock, total int, orderErr error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, l := range locks {
		g, held := h.grants[l.Key]
		if !held {
			added = append(added, l)
		}
		switch {
		case orderErr != nil || l.IsCompanion():
		case held && !g.Mode.Covers(l.Mode):
			orderErr = fmt.Errorf("%w: %.200q is upgraded from %s to %s", lock.ErrLockOrder, l.Name, g.Mode, l.Mode)
		case !held && l.Compare(h.highest) < 0:
			orderErr = fmt.Errorf("%w: %.200q is requested while %.200q is held", lock.ErrLockOrder, l.Name, h.highest.Name)
		}
	}
	return added, len(h.grants) + len(added), orderErr
}

// Keys lists what h holds.
func (h *Holder) Keys() []lock.Key {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Keys(h.grants))
}

// End leaves the queue and reports the end of the hold. Later calls do nothing.
func (h *Holder) End() {
	h.ticket.Leave()
	h.Pool.holders.Delete(h)
	h.mu.Lock()
	id, since, ctx, observers, grants := h.id, h.since, h.ctx, h.observers, h.grants
	h.id, h.grants, h.ctx = 0, nil, nil
	h.mu.Unlock()
	h.freed(grants)
	if id != 0 {
		emit(ctx, observers, Event{Kind: EventEnd, Owner: h.owner, Holder: id, Age: time.Since(since)})
	}
}
