package queue

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// server models a lock manager. It takes a request's names in order, and grants a name
// to a claim that is compatible with all its holders and all earlier waiters.
type server struct {
	mu     sync.Mutex
	claims map[lock.Key][]*claim
	// mostWaiting is the most pooled callers that have waited for one name at once.
	mostWaiting int
}

type claim struct {
	owner   *caller
	mode    lock.Mode
	held    bool
	granted chan struct{}
}

// acquire takes all locks or none, and returns the index of the one that it could not take.
func (s *server) acquire(ctx context.Context, c *caller, wait time.Duration) (at int, ok bool) {
	if wait > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, wait)
		defer cancel()
	}
	for i, l := range c.locks {
		if granted := s.request(c, l, wait != 0 && !l.NoWait); granted != nil {
			select {
			case <-granted:
				continue
			case <-ctx.Done():
			}
		}
		s.release(c)
		return i, false
	}
	return 0, true
}

// request returns a channel that is closed at the grant, or nil for a refusal.
func (s *server) request(c *caller, l lock.Lock, mayWait bool) <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	added := &claim{owner: c, mode: l.Mode, granted: make(chan struct{})}
	claims := append(slices.Clip(s.claims[l.Key]), added)
	if grant(claims); !added.held && !mayWait {
		return nil
	}
	s.claims[l.Key] = claims
	waiting := 0
	for _, other := range claims {
		if !other.held && !other.owner.rival {
			waiting++
		}
	}
	s.mostWaiting = max(s.mostWaiting, waiting)
	return added.granted
}

func (s *server) release(c *caller) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range c.locks {
		s.claims[l.Key] = slices.DeleteFunc(s.claims[l.Key], func(other *claim) bool { return other.owner == c })
		grant(s.claims[l.Key])
	}
}

func grant(claims []*claim) {
	for i, c := range claims {
		if !c.held && !slices.ContainsFunc(claims[:i], func(earlier *claim) bool { return !c.mode.Compatible(earlier.mode) }) {
			c.held = true
			close(c.granted)
		}
	}
}
