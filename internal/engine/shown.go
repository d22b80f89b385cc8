package engine

import (
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Shown is what a connection tells other processes about its locks. Only the goroutine that may
// send statements uses it.
type Shown struct {
	// Since is when a connection was granted its first session lock.
	Since time.Time
	// sinceIsSet says that MySQL has been told.
	sinceIsSet bool

	// announces is set from the first request that announced a name.
	announces bool
	names     []lock.Key
}

// maxAnnounced is more names than any server has room for.
const maxAnnounced = 16

// Announce keeps showing the names of locks that were granted.
func (s *Shown) Announce(locks []lock.Lock) {
	for _, l := range locks {
		if len(s.names) < maxAnnounced && !slices.Contains(s.names, l.Key) {
			s.names = append(s.names, l.Key)
		}
	}
}

func (s *Shown) withdraw(key lock.Key) {
	if s != nil {
		s.names = slices.DeleteFunc(s.names, func(name lock.Key) bool { return name == key })
	}
}
