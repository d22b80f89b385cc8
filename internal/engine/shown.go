package engine

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Shown is what a connection tells other processes about its locks. Only the goroutine that may
// send statements uses it.
type Shown struct {
	// ID stands for the connection's session locks until it takes one of them again.
	ID int64
	// Since is when the connection began to wait, was granted its first session lock, or got a new ID.
	Since time.Time
	// SinceIsSet says that MySQL has been told.
	SinceIsSet bool

	// Announces is set from the first request that announced a name.
	Announces bool
	Names     []lock.Key
}

// Renumber starts a new ID.
func (s *Shown) Renumber() { s.ID, s.Since = rand.Int64N(1e18), time.Now() }

// MaxAnnounced is more names than any server has room for.
const MaxAnnounced = 16

// Announce keeps showing the names of locks that were granted.
func (s *Shown) Announce(locks []lock.Lock) {
	for _, l := range locks {
		if len(s.Names) < MaxAnnounced && !slices.Contains(s.Names, l.Key) {
			s.Names = append(s.Names, l.Key)
		}
	}
}

// Withdraw stops showing a name.
func (s *Shown) Withdraw(key lock.Key) {
	if s != nil {
		s.Names = slices.DeleteFunc(s.Names, func(name lock.Key) bool { return name == key })
	}
}
