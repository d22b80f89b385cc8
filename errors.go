package applock

import (
	"errors"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

// Match these with errors.Is.
var (
	// ErrTimeout means that a lock was not granted within [Timeout] (code -1). A
	// caller's transaction is still usable.
	ErrTimeout = lock.ErrTimeout
	// ErrCanceled means that the context ended or the server cancelled the request
	// (code -2). The error also matches the context's.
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
	// ErrNotHeld means that [Release] found no [Acquire] to undo, or [Fence] no session lock.
	ErrNotHeld = lock.ErrNotHeld
	// ErrUnsupported means that the contract cannot be kept for this engine or statement.
	ErrUnsupported = lock.ErrUnsupported
	// ErrStaleSnapshot means that the transaction would not read what the previous
	// holder committed.
	ErrStaleSnapshot = lock.ErrStaleSnapshot
	// ErrLockOrder means that [StrictOrder] refused a request.
	ErrLockOrder = lock.ErrLockOrder
	// ErrTooManyLocks means that a request would go past [MaxLocks].
	ErrTooManyLocks = lock.ErrTooManyLocks
	// ErrLockLost means that a session lock could no longer be shown to be held.
	ErrLockLost = lock.ErrLockLost
	// ErrCommitUnknown means that COMMIT got no answer, so the transaction may or may
	// not have committed. It is never retried.
	ErrCommitUnknown = lock.ErrCommitUnknown
)

// Stage is where a request was waiting when it failed.
type Stage string

const (
	// StageQueue is behind other callers of this process that want the same name.
	StageQueue Stage = "queue"
	// StagePool is for a connection.
	StagePool Stage = "pool"
	// StageServer is at the database.
	StageServer Stage = "server"
)

// Error describes a lock that was not granted.
type Error struct {
	// Resource is the name that was refused or, where the engine does not tell, the
	// request's first.
	Resource string
	Mode     Mode
	// Code is as sp_getapplock would return it: -1, -2, -3, or -999 for anything else.
	Code   int
	Waited time.Duration
	Stage  Stage
	// Err matches one of this package's errors, or is the driver's.
	Err error
}

func (e *Error) Error() string {
	return fmt.Sprintf("%v (%s lock on %.200q, waited %s, stage %s)", e.Err, e.Mode, e.Resource, e.Waited.Round(time.Millisecond), e.Stage)
}

// Unwrap returns e.Err.
func (e *Error) Unwrap() error { return e.Err }

func newError(r acquire.Refusal) error {
	if errors.As(r.Err, new(*Error)) { // an Intercept has described it already
		return r.Err
	}
	return &Error{Resource: r.Lock.Name, Mode: Mode(r.Lock.Mode), Code: int(r.Code), Waited: r.Waited, Stage: Stage(r.Stage), Err: r.Err}
}
