package engine

import (
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Owner is what a lock lasts for.
type Owner uint8

// The owners.
const (
	Transaction Owner = iota
	Session
)

// String is SQL Server's name for the owner.
func (o Owner) String() string { return [...]string{"Transaction", "Session"}[o] }

// Request is what Acquire takes.
type Request struct {
	Locks []lock.Lock
	Owner Owner
	// Wait bounds all locks together; it may be 0 or lock.Forever.
	Wait time.Duration
	// Joined says that the transaction was open before, and goes on after a refusal.
	Joined     bool
	AllowStale bool
}

// Code is an answer, numbered as by sp_getapplock.
type Code int

// The answers.
const (
	Granted          Code = 0
	GrantedAfterWait Code = 1
	TimedOut         Code = -1
	Canceled         Code = -2
	Deadlock         Code = -3
	Invalid          Code = -999
)

// Answer is the server's reply to a request.
type Answer struct {
	Code Code
	// At is the index of the refused lock.
	At int
	// Cause, if any, says more about a refusal.
	Cause error
}

// Granted reports whether the locks are held.
func (a Answer) Granted() bool { return a.Code == Granted || a.Code == GrantedAfterWait }

var (
	errNoCode = fmt.Errorf("%w: the server sent no return code", lock.ErrInvalid)
	onReplica = Answer{Code: Invalid, Cause: fmt.Errorf("%w: the database is read-only, and a lock on a replica excludes nobody on the primary", lock.ErrUnsupported)}
)

// maxWait keeps a wait, and the arithmetic on it, within 32 bits of milliseconds.
const maxWait = 20 * 24 * time.Hour

// milliseconds rounds a wait up, and is -1 for no limit.
func milliseconds(wait time.Duration) int64 {
	if wait == lock.Forever || wait > maxWait {
		return -1
	}
	return (wait + time.Millisecond - 1).Milliseconds()
}
