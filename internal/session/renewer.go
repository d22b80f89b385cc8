package session

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// renewer renews all leases of a pool together, whenever one of them is due. It has a goroutine while
// there are any.
type renewer struct {
	store   engine.Leases
	changed chan struct{}

	mu      sync.Mutex
	leases  map[int64]*lease
	running bool
}

// newRenewer returns nil for an engine without leases.
func newRenewer(store engine.Leases) *renewer {
	if store == nil {
		return nil
	}
	return &renewer{store: store, changed: make(chan struct{}, 1), leases: map[int64]*lease{}}
}

func (r *renewer) add(l *lease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.leases[l.ID] = l
	l.expiry = time.AfterFunc(l.left(), l.checkTime)
	l.handle.lease.Store(l)
	if !r.running {
		r.running = true
		go r.run()
	}
	r.wake()
}

// remove returns how long l's holder could have gone on.
func (r *renewer) remove(l *lease) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	l.expireIfLate()
	l.expiry.Stop()
	delete(r.leases, l.ID)
	r.wake()
	return l.left()
}

func (r *renewer) wake() {
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

// checkTime ends the hold if its time is up. After a pause of the process, other code may run before the timer's.
func (l *lease) checkTime() {
	l.renewer.mu.Lock()
	defer l.renewer.mu.Unlock()
	l.expireIfLate()
}

// expireIfLate is final, whatever answer comes later. The caller holds the renewer's mutex.
func (l *lease) expireIfLate() {
	if l.renewer.leases[l.ID] == l && l.left() <= 0 {
		l.handle.lose(lock.Wrap(errLeaseUnrenewed, l.failure))
	}
}

func (r *renewer) run() {
	for tried := (time.Time{}); ; {
		all, fastest, due := r.next(tried)
		if len(all) == 0 {
			return
		}
		if wait := time.Until(due); wait > 0 {
			select {
			case <-r.changed:
			case <-time.After(wait):
			}
			continue
		}
		r.renew(fastest.handle.attempt, all)
		tried = time.Now()
	}
}

// next returns the leases that are not lost, the one with the shortest heartbeat, and when to renew them.
func (r *renewer) next(tried time.Time) (all []*lease, fastest *lease, due time.Time) {
	const triesPerHeartbeat = 10
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.leases, func(_ int64, l *lease) bool { return l.handle.loss.Load() != nil })
	for _, l := range r.leases {
		if fastest == nil || l.heartbeat < fastest.heartbeat {
			fastest = l
		}
		at := l.Since.Add(l.heartbeat)
		if again := tried.Add(l.heartbeat / triesPerHeartbeat); again.After(at) {
			at = again
		}
		if due.IsZero() || at.Before(due) {
			due = at
		}
	}
	r.running = len(r.leases) > 0
	return slices.Collect(maps.Values(r.leases)), fastest, due
}

// minRenewalTime keeps a very short heartbeat from giving up on each connection before it can answer.
const minRenewalTime = 250 * time.Millisecond

// renew tries once, for about a's heartbeat, and reports whether the database answered. A new term counts
// from before the statement was sent, however late that arrives.
func (r *renewer) renew(a *acquire.Attempt, leases []*lease) (answered bool) {
	defer logPanic(a)
	limit := min(max(a.Heartbeat, minRenewalTime), lock.CleanupTimeout)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(a.Ctx), limit)
	defer cancel()
	terms := make([]engine.Lease, len(leases))
	for i, l := range leases {
		terms[i] = l.terms()
	}
	var sent time.Time
	var renewed, ended []int64
	err := a.Borrow(ctx, func(c engine.Conn) (err error) {
		sent = time.Now()
		renewed, ended, err = r.store.Renew(ctx, c, terms, limit/4)
		return err
	})

	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range leases {
		l.failure = err
		l.expireIfLate()
	}
	for _, id := range renewed {
		if l := r.leases[id]; l != nil && sent.After(l.Since) {
			l.Since = sent
			l.expiry.Reset(l.left())
		}
	}
	for _, id := range ended {
		if l := r.leases[id]; l != nil {
			l.handle.lose(errLeaseEnded)
		}
	}
	return err == nil
}
