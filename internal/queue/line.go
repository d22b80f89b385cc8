package queue

import (
	"container/list"
	"slices"
	"sync"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

const (
	// maxAtServer is how many callers may wait for one name at the server.
	maxAtServer = 2
	// probeInterval is how long a line may stand still before it probes.
	probeInterval = 50 * time.Millisecond
)

type state uint8

const (
	outside state = iota
	queued
	waiting // admitted, and may wait for the name at the server
	probing // admitted, and may not wait for the name at the server
	trying  // its request never waits, so nobody queues behind it
	granted
)

// entry is one request's place in the line for one name.
type entry struct {
	line    *line
	mode    lock.Mode
	since   time.Time
	arrival uint64 // orders the requests of a queue
	first   bool   // the request's first name, so no other name can keep it from this one
	only    bool   // the request's only name
	refused bool   // a probe of this name failed, so the request got past its earlier names
	lasting bool   // see Ticket.Granted

	state    state
	element  *list.Element
	admitted chan struct{} // made only if the entry is queued
}

// reached reports whether the request would be at this name if it had gone straight to
// the server. Otherwise it may be held up by an earlier name.
func (e *entry) reached() bool { return e.first || e.refused }

// line holds the entries for one name.
type line struct {
	key    lock.Key
	serial bool
	mu     *sync.Mutex // the queue's; guards the line and its entries

	entries  int
	queue    list.List
	retrying []*entry // refused entries that are probing again

	queued   modeCounts
	admitted modeCounts // waiting, probing or granted
	granted  modeCounts
	first    modeCounts // waiting or probing for their first name
	only     modeCounts // waiting or probing for their only name
	waiting  int
	lasting  int

	busy  bool        // a probe was refused since the last grant
	timer *time.Timer // calls probe while the queue has entries
}

// admission returns the state that e can take if no queued entry is in its way.
func (l *line) admission(e *entry) state {
	switch {
	case l.admitted.allow(e.mode) && l.hasRoom(e):
		return waiting
	case l.admitted.allow(e.mode) && !l.busy:
		return probing
	case l.hasRoom(e) && !l.serial && l.lasting == 0 && l.only.modes() == 0 && l.first.allow(e.mode):
		// One caller waits at the server behind the holders, for a quick hand-over.
		return waiting
	}
	return queued
}

// hasRoom reports whether e may wait at the server. The last place is kept for a request
// that has reached the name, as one that is held up elsewhere would not use it.
func (l *line) hasRoom(e *entry) bool {
	return l.waiting == 0 || l.waiting < maxAtServer && e.reached()
}

// admit lets in the queued entries that can go. As at the server, an entry passes only
// entries whose modes are compatible with its own.
func (l *line) admit() {
	// Free places go first to those who were refused, or they could miss every one.
	for _, e := range slices.Clone(l.retrying) {
		if l.hasRoom(e) && l.lasting == 0 {
			l.move(e, waiting)
		}
	}
	front := l.queue.Front()
	var blocked modeSet
	for element := front; element != nil && l.queued.modes()&^blocked != 0; {
		e := element.Value.(*entry)
		element = element.Next()
		if next := l.admission(e); next != queued && !blocked.has(e.mode) {
			l.move(e, next)
		} else {
			blocked |= behind(e.mode)
		}
	}
	l.schedule(l.queue.Front() != front)
}

// probe admits entries that the server might grant although admit keeps them queued: those
// ahead may be held up by other names, or the name may have come free unnoticed. For each
// mode it admits at most one entry that has reached the name, and one that has not.
func (l *line) probe() {
	var grantable, blocked, tried modeSet
	for mode := range lock.Requestable {
		if l.queued[mode] > 0 && l.granted.allow(mode) && l.first.allow(mode) && l.only[mode] == 0 {
			grantable |= 1 << mode
		}
	}
	for element := l.queue.Front(); element != nil && grantable&^blocked != 0; {
		e := element.Value.(*entry)
		element = element.Next()
		// The probe of a later name also shows whether its request is still in the others' way.
		due := !blocked.has(e.mode) && (grantable.has(e.mode) || !e.first)
		if e.reached() {
			blocked |= behind(e.mode)
		} else if due {
			due = !tried.has(e.mode)
			tried |= 1 << e.mode
		}
		if due {
			l.move(e, probing)
		}
	}
	l.admit()
}

// schedule keeps the timer running while entries are queued. Progress postpones it.
func (l *line) schedule(progress bool) {
	switch needed := l.queue.Len() > 0 && !l.serial; {
	case needed && l.timer == nil:
		l.timer = time.AfterFunc(probeInterval, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.probe()
			l.schedule(true)
		})
	case needed && progress:
		l.timer.Reset(probeInterval)
	case !needed && l.timer != nil:
		l.timer.Stop()
		l.timer = nil
	}
}

// move changes an entry's state, keeps the line's counts, and wakes a caller that was queued.
func (l *line) move(e *entry, next state) {
	switch {
	case e.state == queued:
		l.queue.Remove(e.element)
		close(e.admitted)
	case e.state == probing && e.refused:
		l.retrying = slices.DeleteFunc(l.retrying, func(other *entry) bool { return other == e })
	}
	l.count(e, -1)
	e.state = next
	l.count(e, +1)
	switch {
	case next == queued:
		e.admitted = make(chan struct{})
		e.element = l.insert(e)
	case next == probing && e.refused:
		l.retrying = append(l.retrying, e)
	}
}

// insert puts a new entry last, and a refused one before those that arrived after it.
func (l *line) insert(e *entry) *list.Element {
	for element := l.queue.Front(); e.refused && element != nil; element = element.Next() {
		if element.Value.(*entry).arrival > e.arrival {
			return l.queue.InsertBefore(e, element)
		}
	}
	return l.queue.PushBack(e)
}

func (l *line) count(e *entry, delta int) {
	switch e.state {
	case outside, trying:
		return
	case queued:
		l.queued[e.mode] += delta
		return
	case waiting:
		l.waiting += delta
	case granted:
		l.granted[e.mode] += delta
		if e.lasting {
			l.lasting += delta
		}
	}
	l.admitted[e.mode] += delta
	if e.first && e.state != granted {
		l.first[e.mode] += delta
	}
	if e.only && e.state != granted {
		l.only[e.mode] += delta
	}
}
