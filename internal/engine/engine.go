// Package engine says what the plugin needs of a database. Each package below it is one kind of
// database, with all its lock SQL, and package dialect chooses among them.
//
// No interface here is optional, so an engine can embed another and replace only what differs.
package engine

import (
	"context"
	"database/sql"
	"time"

	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

// Engine takes locks in one kind of database. An instance serves one pool.
type Engine interface {
	Traits() Traits
	Locks
	Transactions
	RowReader
	Inspector
	Rows
	// Sessions returns the engine's session locks, or ErrUnsupported.
	Sessions() (Sessions, error)
}

// Traits are the ways in which an engine behaves that callers must allow for.
type Traits struct {
	txstate.Rules
	// OneLock says that a transaction's lock stands for all names, and keeps out every other writer.
	OneLock bool
	// LocksAreRows says that a transaction with a lock has used a table.
	LocksAreRows bool
	// FirstReadFixesSnapshot says that, by default, a transaction's first plain read decides what the later ones see.
	FirstReadFixesSnapshot bool
	// GuessSeesUncommitted says that a read for [Guess] is as good on any connection.
	GuessSeesUncommitted bool
	// VerifyLocksRows says that rows which were read for [Verify] cannot change afterwards.
	VerifyLocksRows bool
}

// Locks takes locks.
type Locks interface {
	// Effective is the mode that the engine takes for the requested one.
	Effective(lock.Mode) lock.Mode
	// Acquire takes all of the locks, in order, or none. After a refusal the connection is as it
	// was; after an error its state is in doubt. Only an engine with OneLock is asked for no names.
	//
	// For the owner Session the locks are candidates, of which it takes the first that is free
	// and whose companion is free too. It takes and drops that companion. Only a request with one
	// candidate may wait, and the connection must hold none of them.
	Acquire(ctx context.Context, c Conn, r Request) (Answer, error)
	// Needed picks what an open transaction must ask for: all that is wanted if a rollback to
	// a savepoint may have freed it, or else only what was never granted.
	Needed(wanted, neverGranted []lock.Lock) []lock.Lock
	// CheckLevel returns the error with which Acquire would refuse an open transaction because of
	// its isolation level. It takes no lock.
	CheckLevel(ctx context.Context, c Conn) error
	// Held says in which mode c's transaction holds a lock. granted has the mode in this process's record.
	Held(ctx context.Context, c Conn, granted lock.Lock) (lock.Mode, error)
	// EarlyRelease returns the way to undo one Acquire before the transaction ends, or ErrUnsupported.
	EarlyRelease() (Release, error)
}

// Release frees a lock, and reports whether it was held.
type Release func(ctx context.Context, c Conn, l lock.Lock) (bool, error)

// Transactions is what happens on a connection around the locks.
type Transactions interface {
	// Connect takes a connection of the pool, and returns when ctx ends.
	Connect(ctx context.Context, db *sql.DB) (*sql.Conn, error)
	// Batch says how a connector may send BEGIN in one message with the locks, if at all. c has no transaction.
	Batch(ctx context.Context, c Conn) (_ connector.Batch, ok bool)
	// ReleaseQuery, unless it is "", may follow COMMIT or ROLLBACK in one message. If it gives a row, Reset
	// need not release the keys.
	ReleaseQuery(keys []lock.Key) string
	// Begin calls begin, which starts a transaction on c. That may wait for a lock.
	Begin(ctx context.Context, c Conn, wait time.Duration, begin func() error) (Answer, error)
	Savepoints() Savepoints
	// CheckOpen returns txstate.ErrEndedByServer if c's transaction has been rolled back without the
	// driver noticing. failure is the last error of its statements, or nil.
	CheckOpen(ctx context.Context, c Conn, failure error) error
	// Reset removes from c what outlives its transaction, and reports whether c is fit for the pool.
	// It runs after the commit, so that the next holder reads what was written.
	Reset(ctx context.Context, c Conn, e Ended) (fit bool)
	// Classify sorts an error of any statement.
	Classify(error) Fault
	// CommitRefused reports whether an error of COMMIT proves that nothing was committed.
	CommitRefused(error) bool
}

// Ended is a transaction that has ended.
type Ended struct {
	// Failed says that its COMMIT or ROLLBACK did, and InDoubt that a request got no answer.
	Failed, InDoubt bool
	// SetIsolation says that it began with a level of its own.
	SetIsolation bool
	// Keys lists what it was granted.
	Keys func() []lock.Key
}

// Clean reports whether nothing is known against the connection.
func (e Ended) Clean() bool { return !e.Failed && !e.InDoubt }

// Savepoints are the statements that a savepoint's name follows. Release is empty where a
// savepoint costs nothing and the next of its name takes its place.
type Savepoints struct{ Set, RollbackTo, Release string }

// Fault is a kind of statement error.
type Fault uint8

// The faults.
const (
	Other Fault = iota
	// Transient is a lock timeout or a deadlock.
	Transient
	// Stale is a serialization failure.
	Stale
	// Fenced is the error that FenceUpsert provokes.
	Fenced
	// Moved ends a read that takes no locks, because data moved under it. The read can be sent again.
	Moved
	// Aborted says that an earlier statement failed, and that the transaction has ignored all since.
	Aborted
)
