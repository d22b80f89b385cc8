package world

import (
	"context"
	"slices"
	"sync"

	"github.com/gorm-applock/applock"
)

// Recorder is an observer that keeps its events.
type Recorder struct {
	mu     sync.Mutex
	events []applock.Event
}

// Observe keeps e.
func (r *Recorder) Observe(_ context.Context, e applock.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, e)
}

// Of returns the events of one kind.
func (r *Recorder) Of(kind applock.EventKind) []applock.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.events), func(e applock.Event) bool { return e.Kind != kind })
}

// Reset forgets the events so far.
func (r *Recorder) Reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = nil
}

// Granted lists the distinct names that were granted.
func (r *Recorder) Granted() (all []string) {
	for _, e := range r.Of(applock.EventResult) {
		for _, claim := range e.Locks {
			if e.Err == nil && !slices.Contains(all, claim.Resource) {
				all = append(all, claim.Resource)
			}
		}
	}
	return all
}
