package engine

import (
	"context"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Sessions keeps session locks on a connection, once [Locks.Acquire] has granted them.
type Sessions interface {
	// Fold returns the same key for all that may be one lock at the server.
	Fold(lock.Key) lock.Key
	// Renumber comes before c takes a name that it has held before, so that Terminate can tell the two holds apart.
	Renumber(ctx context.Context, c Conn) error
	// CheckSession reports whether c holds key, or returns ErrReadOnly if its server is no longer the
	// primary. heartbeat is the longest of its locks.
	CheckSession(ctx context.Context, c Conn, key lock.Key, heartbeat time.Duration) (bool, error)
	// CheckFence is CheckSession, and also reports whether c's server has granted witness to a
	// transaction. It keeps no lock.
	CheckFence(ctx context.Context, c Conn, key, witness lock.Key) (held, fenced bool, err error)
	// RestartSession makes c usable after a statement has failed. The locks stay.
	RestartSession(ctx context.Context, c Conn, heartbeat time.Duration) error
	// ReleaseSession frees a lock, and reports whether it was held.
	ReleaseSession(ctx context.Context, c Conn, l lock.Lock) (bool, error)
	// EndSession removes all else that was kept on c, after the last lock was released.
	EndSession(ctx context.Context, c Conn) error
	// Terminate ends the session of a listed entry if the entry still stands, and reports whether it did.
	Terminate(ctx context.Context, c Conn, s SessionInfo) (bool, error)
}

// FenceAnswer reads the statements of CheckSession and CheckFence, which answer 1 for the lock, 2 for
// both, and 3 on a server that is not the primary.
func FenceAnswer(code int64, err error) (held, fenced bool, _ error) {
	if err == nil && code == 3 {
		err = ErrReadOnly
	}
	return err == nil && code > 0, err == nil && code == 2, err
}
