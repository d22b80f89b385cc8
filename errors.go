package applock

import (
	"errors"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

// The plugin's errors. Match them with errors.Is.
var (
	// ErrTimeout means that a lock was not granted within [Timeout] (code -1). A
	// caller's transaction is still usable.
	ErrTimeout = lock.ErrTimeout
	// ErrCanceled means that the context ended or the server cancelled the request (code -2). If
	// the context ended, errors.Is matches its error too.
	ErrCanceled = lock.ErrCanceled
	// ErrDeadlock means that the request was a deadlock's victim (code -3). The owner
	// of the transaction must roll it back.
	ErrDeadlock = lock.ErrDeadlock
	// ErrInvalid means a bad name, option or template (code -999).
	ErrInvalid = lock.ErrInvalid
	// ErrNoTransaction means that the call needs an open transaction.
	ErrNoTransaction = lock.ErrNoTransaction
	// ErrNotInstalled means that the plugin is not registered on the *gorm.DB.
	ErrNotInstalled = errors.New("applock: the plugin is not installed; call db.Use(applock.New())")
	// ErrNotHeld means that [Release] found no [Acquire] to undo, [Fence] found no session lock, or
	// [Terminate] could not confirm that the session still holds or waits for the lock.
	ErrNotHeld = lock.ErrNotHeld
	// ErrUnsupported means that the plugin cannot do this safely on this database or for this
	// statement. The message says why.
	ErrUnsupported = lock.ErrUnsupported
	// ErrStaleSnapshot means that the transaction would not read what the previous
	// holder committed.
	ErrStaleSnapshot = lock.ErrStaleSnapshot
	// ErrLockOrder means that [StrictOrder] refused a request that could deadlock.
	ErrLockOrder = lock.ErrLockOrder
	// ErrTooManyLocks means that the transaction would hold more names than [MaxLocks] allows.
	ErrTooManyLocks = lock.ErrTooManyLocks
	// ErrLockLost means that a session lock is lost, or that the server did not confirm it in time.
	ErrLockLost = lock.ErrLockLost
	// ErrCommitUnknown means that the transaction may or may not have committed: COMMIT got no
	// answer, or an error that does not prove a rollback. [Retry] never repeats such a call.
	ErrCommitUnknown = lock.ErrCommitUnknown
)

// Stage is where a request was waiting when it failed.
type Stage string

const (
	// StageQueue is the wait behind other callers in this process that want the same name.
	StageQueue Stage = "queue"
	// StagePool is the wait for a connection from the pool.
	StagePool Stage = "pool"
	// StageServer is the wait for the lock at the database.
	StageServer Stage = "server"
)

// Error describes a lock that was not granted. Get it with errors.As.
type Error struct {
	// Resource is the name that was refused, or the request's first name if the database
	// does not say which.
	Resource string
	// Mode is the mode that was requested for Resource.
	Mode Mode
	// Code is as sp_getapplock would return it: -1, -2, -3, or -999 for anything else.
	Code int
	// Waited is how long the request waited, and Stage is where it was waiting when it failed.
	Waited time.Duration
	Stage  Stage
	// Err matches one of this package's errors, or is the driver's.
	Err error
}

// Error returns the cause, with the lock's mode and name, the time waited and the stage.
func (e *Error) Error() string {
	return fmt.Sprintf("%v (%s lock on %.200q, waited %s, stage %s)", e.Err, e.Mode, e.Resource, e.Waited.Round(time.Millisecond), e.Stage)
}

// Unwrap returns e.Err, so that errors.Is matches it.
func (e *Error) Unwrap() error { return e.Err }

func newError(r acquire.Refusal) error {
	if errors.As(r.Err, new(*Error)) { // an Intercept has described it already
		return r.Err
	}
	return &Error{Resource: r.Lock.Name, Mode: Mode(r.Lock.Mode), Code: int(r.Code), Waited: r.Waited, Stage: Stage(r.Stage), Err: r.Err}
}
