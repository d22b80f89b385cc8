// Package lock is the vocabulary that the plugin's layers share: locks, modes,
// name segments and errors.
package lock

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"
)

// Public is the default principal.
const Public = "public"

// Forever is the wait that has no limit.
const Forever time.Duration = -1

// CleanupTimeout bounds each step that must run although the context has ended.
const CleanupTimeout = 5 * time.Second

// CleanupContext is detached from ctx, and bounded.
func CleanupContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), CleanupTimeout)
}

// Key identifies a lock within one database.
type Key struct {
	Name      string
	Principal string
}

// Compare gives the one order in which locks are taken.
func (k Key) Compare(other Key) int {
	return cmp.Or(strings.Compare(k.Name, other.Name), strings.Compare(k.Principal, other.Principal))
}

// Lock is one name of a request.
type Lock struct {
	Key
	Mode Mode
	// NoWait asks the server to refuse this name rather than wait for it.
	NoWait bool
}

// Normalize sorts locks in place and leaves one lock per key, in a mode that
// covers all that were asked for.
func Normalize(locks []Lock) []Lock {
	slices.SortFunc(locks, func(a, b Lock) int { return a.Compare(b.Key) })
	distinct := locks[:0]
	for _, l := range locks {
		if last := len(distinct) - 1; last >= 0 && distinct[last].Key == l.Key {
			distinct[last].Mode = distinct[last].Mode.Combine(l.Mode)
		} else {
			distinct = append(distinct, l)
		}
	}
	return distinct
}

// Missing returns those of wanted that the normalized held does not cover.
func Missing(wanted, held []Lock) []Lock {
	var missing []Lock
	for _, l := range wanted {
		i, found := slices.BinarySearchFunc(held, l.Key, func(h Lock, k Key) int { return h.Compare(k) })
		if !found || !held[i].Mode.Covers(l.Mode) {
			missing = append(missing, l)
		}
	}
	return missing
}

// NameSet is a set of names that is safe for concurrent use. The zero value is empty.
type NameSet struct {
	mu    sync.Mutex
	names map[string]bool
}

// Add puts the names of locks in the set, and returns its size.
func (s *NameSet) Add(locks []Lock) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.names == nil {
		s.names = map[string]bool{}
	}
	for _, l := range locks {
		s.names[l.Name] = true
	}
	return len(s.names)
}

// Has reports whether l's name is in the set.
func (s *NameSet) Has(l Lock) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.names[l.Name]
}

// Keys returns the keys of locks.
func Keys(locks []Lock) []Key {
	keys := make([]Key, len(locks))
	for i, l := range locks {
		keys[i] = l.Key
	}
	return keys
}
