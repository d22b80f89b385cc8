package engine

import (
	"context"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Inspector can list the locks of other sessions.
type Inspector interface {
	Engine
	// Inspect lists the sessions that hold or await a lock. It may return some
	// together with an error that names the grant needed to see the rest.
	Inspect(ctx context.Context, c Conn, key lock.Key) ([]SessionInfo, error)
}

var _ = []Inspector{sqlServer{}, (*postgres)(nil), (*mysql)(nil)}

// SessionInfo is a holder or waiter as the server sees it.
type SessionInfo struct {
	ID            int64
	Mode          lock.Mode
	Granted       bool
	Owner         string
	Host, Program string
	Age           time.Duration
	Inexact       bool
}
