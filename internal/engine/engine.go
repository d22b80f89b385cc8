// Package engine holds all that differs between databases, and all lock SQL. Every engine
// implements [Engine]; what only some can do, or need, is an optional interface.
package engine

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// Engine takes locks in one kind of database. An instance serves one pool.
type Engine interface {
	// Effective is the mode that the engine takes for the requested one.
	Effective(lock.Mode) lock.Mode
	// Acquire takes all of the locks, in order, or none. After a refusal the
	// connection is as it was; after an error its state is in doubt.
	//
	// For the owner Session the locks are candidates, of which it takes the first that is free
	// and whose companion is free too. It takes and drops that companion. Only a request with one
	// candidate may wait, and the connection must hold none of them.
	Acquire(ctx context.Context, c Conn, r Request) (Answer, error)
	// Needed picks what an open transaction must ask for: all that is wanted if a rollback to
	// a savepoint may have freed it, or else only what was never granted.
	Needed(wanted, neverGranted []lock.Lock) []lock.Lock

	Savepoints() Savepoints
	RowReader
	// Classify sorts an error of any statement.
	Classify(error) Fault
	// CommitRefused reports whether an error of COMMIT proves that nothing was committed.
	CommitRefused(error) bool
}

// New returns an engine for the GORM dialect of that name.
func New(dialect string) (Engine, error) {
	switch dialect {
	case "sqlserver":
		return sqlServer{}, nil
	case "postgres":
		return &postgres{}, nil
	case "mysql":
		return &mysql{}, nil
	case "sqlite":
		return sqlite{}, nil
	default:
		return nil, fmt.Errorf("%w: dialect %q; the engines are sqlserver, postgres, mysql and sqlite", lock.ErrUnsupported, dialect)
	}
}

// Is reports whether e implements the optional interface I.
func Is[I Engine](e Engine) bool {
	_, ok := e.(I)
	return ok
}

// Server has a lock manager that tells names apart. Every engine is a Server or [Embedded].
type Server interface {
	Engine
	// Held asks in which mode c holds a lock.
	Held(ctx context.Context, c Conn, owner Owner, key lock.Key) (lock.Mode, error)
	// ReleaseSession frees a session lock, and reports whether it was held.
	ReleaseSession(ctx context.Context, c Conn, l lock.Lock) (bool, error)
}

// SessionKeeper keeps more than the locks on a connection with session locks: an open transaction,
// or a record of their age.
type SessionKeeper interface {
	Engine
	// CheckSession reports whether c holds key, and replaces the transaction if others wait for its end.
	CheckSession(ctx context.Context, c Conn, key lock.Key, heartbeat time.Duration) (bool, error)
	// RestartSession replaces any transaction, which may have failed. The locks stay.
	RestartSession(ctx context.Context, c Conn, heartbeat time.Duration) error
	// EndSession removes what was kept, after the last lock was released.
	EndSession(ctx context.Context, c Conn) error
}

// Embedded has one lock that stands for all names. No network can stall a call or leave a
// connection in doubt, and closing one may lose an in-memory database.
type Embedded interface {
	Engine
	// Begin calls begin, which starts a transaction on c and may take the lock.
	Begin(ctx context.Context, c Conn, wait time.Duration, begin func() error) (Answer, error)
	// Recover makes c fit for the pool after its COMMIT or ROLLBACK failed.
	Recover(c Conn)
}

// EarlyReleaser can free a transaction's lock before the transaction ends.
type EarlyReleaser interface {
	Engine
	// ReleaseEarly undoes one Acquire, and reports whether the lock was held.
	ReleaseEarly(ctx context.Context, c Conn, l lock.Lock) (bool, error)
}

// LateReleaser has locks that outlive the transaction, so every transaction's end must be seen.
type LateReleaser interface {
	Engine
	// ReleaseAll runs after the commit, so that the next holder reads what it wrote.
	ReleaseAll(ctx context.Context, c Conn, keys []lock.Key) error
}

// Opener has a driver that may go on opening a connection after the context has ended.
type Opener interface {
	Engine
	// Open is db.Conn, but returns when ctx ends.
	Open(ctx context.Context, db *sql.DB) (*sql.Conn, error)
}

// IsolationResetter has connections that keep a transaction's isolation level after it.
type IsolationResetter interface {
	Engine
	ResetIsolation(ctx context.Context, c Conn) error
}

// RollbackProber can roll a transaction back, when a statement fails, without the driver noticing.
type RollbackProber interface {
	Engine
	// InTransaction asks whether c's transaction has survived a failure.
	InTransaction(ctx context.Context, c Conn, after Fault) bool
}

// Savepoints are the statements that a savepoint's name follows. Release is empty where a
// savepoint costs nothing and the next of its name takes its place.
type Savepoints struct{ Set, RollbackTo, Release string }

var standardSavepoints = Savepoints{"SAVEPOINT ", "ROLLBACK TO SAVEPOINT ", "RELEASE SAVEPOINT "}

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
)
