package engine

import (
	"context"
	"errors"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Inspector lists the sessions that hold or await locks. A list may come together with an error,
// which is an [IncompleteError] if the server told all that it would.
type Inspector interface {
	// Inspect lists the holders and waiters of one lock.
	Inspect(ctx context.Context, c Conn, key lock.Key) ([]SessionInfo, error)
	// InspectAll lists those of all locks of the database. Where the server shows a hash, it
	// looks for the name among known.
	InspectAll(ctx context.Context, c Conn, known []lock.Key) ([]SessionInfo, error)
	// CheckPrimary returns ErrReadOnly if c's server has kept the connection, but is not the primary.
	CheckPrimary(ctx context.Context, c Conn) error
	// Survey tells an operator how the server and its settings bear on locks.
	Survey(ctx context.Context, c Conn) ([]Finding, error)
}

// IncompleteError names the grant or setting that would show more.
type IncompleteError struct{ Err error }

func (e IncompleteError) Error() string { return e.Err.Error() }

func (e IncompleteError) Unwrap() error { return e.Err }

// SessionInfo is a holder or waiter as the server sees it.
type SessionInfo struct {
	ID int64
	// Key is the server's own spelling of the lock. Name is empty if it cannot be read.
	Key, Name     string
	Mode          lock.Mode
	Granted       bool
	Owner         string
	Host, Program string
	Age           time.Duration
	Inexact       bool
	// Token tells this hold or wait from the session's later ones.
	Token string
}

// ByHand is how a person takes a lock on one kind of server.
type ByHand struct {
	Server string
	// Key is what the server sees.
	Key string
	// Take holds the lock exclusively until Release.
	Take, Release string
}

// Finding is one thing that a survey found.
type Finding struct {
	Topic, Value string
	// Advice is empty if there is nothing to do.
	Advice string
}

// Advise returns f with advice, if that is needed.
func (f Finding) Advise(needed bool, advice string) Finding {
	if needed {
		f.Advice = advice
	}
	return f
}

// Advice that is the same for each server.
const (
	AdvisePrimary     = "Connect to the primary: locks are refused here."
	AdviseSynchronous = "If this server can fail over, make its commits synchronous. Otherwise a failover can lose committed work, and once and the outbox then do it again."
)

// NoteReplica turns the result of CheckPrimary into the error that goes with a list of locks.
func NoteReplica(err error) error {
	if errors.Is(err, ErrReadOnly) {
		return IncompleteError{errors.New("this server is a replica or read-only, and does not know the primary's locks; connect to the primary")}
	}
	return err
}
