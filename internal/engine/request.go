package engine

import (
	"database/sql"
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
	// Joined says that the transaction was open before, and goes on after a refusal. For a session
	// lock it says that the connection has been asked for one before.
	Joined bool
	// Unused says that the transaction has sent nothing but BEGIN, at the level Isolation.
	Unused     bool
	Isolation  sql.IsolationLevel
	AllowStale bool
	// NoParameters asks for a statement without any, which can share a message with BEGIN.
	NoParameters bool
	// SingleWriter says that all clients reach the same node of a cluster.
	SingleWriter bool
	// Announce lets other processes read the names.
	Announce bool
	// Limit, if set, makes Locks candidates, all in one mode: up to Limit of those that are free
	// are taken, in order and without a wait. None is TimedOut.
	Limit int
	// Holds says which candidates the transaction was granted before.
	Holds func(lock.Key) bool
	// Heartbeat, if set, is the longest of the connection's session locks from now on. The server's
	// idle limit is raised to fit it.
	Heartbeat time.Duration
}

// Took is the answer for the candidates that were taken.
func Took(taken []lock.Lock) Answer {
	if len(taken) == 0 {
		return Answer{Code: TimedOut}
	}
	return Answer{Code: Granted, Taken: taken}
}

// Code is an answer. The refusals are numbered as by sp_getapplock.
type Code int

// The answers. The zero Code is none, so that an engine cannot grant by mistake.
const (
	Granted          Code = 1
	GrantedAfterWait Code = 2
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
	// Taken are the candidates that were granted, for a request with a Limit or a session lock.
	Taken []lock.Lock
	// AfterSnapshot says that the transaction's snapshot is older than the grant, though it has read nothing.
	AfterSnapshot bool
	// Read says that the engine has started the snapshot, and found it current.
	Read bool
	// Again, if set, has a transaction that is not Joined ask again.
	Again Again
	// Warning, if any, is about the server.
	Warning string
}

// Granted reports whether the locks are held.
func (a Answer) Granted() bool { return a.Code == Granted || a.Code == GrantedAfterWait }

// ErrNoCode is the error for a reply that is neither a grant nor a refusal.
var ErrNoCode = fmt.Errorf("%w: the server sent no return code", lock.ErrInvalid)

// ErrReadOnly is the cause of a replica's refusal.
var ErrReadOnly = fmt.Errorf("%w: the database is a replica or read-only, and a lock there excludes nobody on the primary; connect to the primary", lock.ErrUnsupported)

// OnReplica is a replica's refusal.
var OnReplica = Answer{Code: Invalid, Cause: ErrReadOnly}

// Interrupted is the answer for a wait that the server broke off after so long. Past its own
// limit on statements, which may be 0 for none, that is a timeout.
func Interrupted(at int, waited, limit time.Duration, setting string) Answer {
	if limit > 0 && waited >= limit {
		return Answer{Code: TimedOut, At: at, Cause: fmt.Errorf("the server's %s of %s ended the wait", setting, limit)}
	}
	return Answer{Code: Canceled, At: at}
}

// maxWait keeps a wait, and the arithmetic on it, within 32 bits of milliseconds.
const maxWait = 20 * 24 * time.Hour

// Milliseconds rounds a wait up, and is -1 for no limit.
func Milliseconds(wait time.Duration) int64 {
	if wait == lock.Forever || wait > maxWait {
		return -1
	}
	return (wait + time.Millisecond - 1).Milliseconds()
}
