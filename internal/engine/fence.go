package engine

import (
	"context"

	"github.com/gorm-applock/applock/internal/lock"
)

// Fencer has session locks to which a transaction can be tied.
type Fencer interface {
	Server
	// CheckFence reports whether c holds the session lock key, and whether c's server has granted its
	// companion to a transaction. It takes no lock.
	CheckFence(ctx context.Context, c Conn, key lock.Key) (held, fenced bool, err error)
}

var (
	_ Fencer = (*postgres)(nil)
	_ Fencer = (*mysql)(nil)
	_ Fencer = sqlServer{}
)

// fenceAnswer reads CheckFence's statements, which answer 1 for the lock, and 2 for both.
func fenceAnswer(code int64, err error) (held, fenced bool, _ error) {
	return err == nil && code > 0, err == nil && code == 2, err
}
