package engine

import (
	"context"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Sessions keeps session locks on a connection, once [Locks.Acquire] has granted them.
type Sessions interface {
	// CheckSession reports whether c holds key. heartbeat is the longest of its locks.
	CheckSession(ctx context.Context, c Conn, key lock.Key, heartbeat time.Duration) (bool, error)
	// CheckFence reports whether c holds key, and whether c's server has granted its companion to a
	// transaction. It takes no lock.
	CheckFence(ctx context.Context, c Conn, key lock.Key) (held, fenced bool, err error)
	// RestartSession makes c usable after a statement has failed. The locks stay.
	RestartSession(ctx context.Context, c Conn, heartbeat time.Duration) error
	// ReleaseSession frees a lock, and reports whether it was held.
	ReleaseSession(ctx context.Context, c Conn, l lock.Lock) (bool, error)
	// EndSession removes all else that was kept on c, after the last lock was released.
	EndSession(ctx context.Context, c Conn) error
	// Terminate ends the session of a listed entry if the entry still stands, and reports whether it did.
	Terminate(ctx context.Context, c Conn, s SessionInfo) (bool, error)
}

// FenceAnswer reads CheckFence's statements, which answer 1 for the lock, and 2 for both.
func FenceAnswer(code int64, err error) (held, fenced bool, _ error) {
	return err == nil && code > 0, err == nil && code == 2, err
}
