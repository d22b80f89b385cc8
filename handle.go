package applock

import (
	"context"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
)

// Handle is a session lock from [LockSession] or [TryLockSession], which lasts until its Release.
// It is safe for concurrent use.
type Handle struct {
	ctx     context.Context
	release func() error
}

// LockSession waits for the lock on resource, and holds it outside any transaction until the caller
// calls [Handle.Release]. db's context limits only the wait. For a lock that ends with a function,
// use [WithSessionLock]. SQLite needs [LockTable].
//
// Handles share connections, so a process can hold thousands. A lost connection ends all its handles.
func LockSession(db *gorm.DB, resource string, opts ...Option) (*Handle, error) {
	c, err := newSessionCall(db, resource, true, opts, callKind{})
	if err != nil {
		return nil, err
	}
	h, _, err := c.lockSession()
	return h, err
}

// TryLockSession takes a session lock as [LockSession] does, but returns (nil, false, nil) if
// somebody else holds resource. It does not wait, unless opts has a [Timeout].
func TryLockSession(db *gorm.DB, resource string, opts ...Option) (*Handle, bool, error) {
	c, err := newSessionCall(db, resource, true, opts, callKind{try: true})
	if err != nil {
		return nil, false, err
	}
	h, result, err := c.lockSession()
	if result.Busy {
		return nil, false, nil
	}
	return h, err == nil, err
}

func (c call) lockSession() (*Handle, acquire.Result, error) {
	if c.db.DryRun {
		ctx, cancel := context.WithCancel(context.WithoutCancel(c.Ctx))
		return &Handle{ctx, func() error { cancel(); return nil }}, acquire.Result{}, nil
	}
	h, result, err := c.plugin.sessions.Lock(c.Attempt)
	if err != nil {
		return nil, result, err
	}
	return &Handle{h.Context(), h.Release}, result, nil
}

// Context is for the work under the lock, and for [Fence]. It ends at [Handle.Release], or with
// the cause [ErrLockLost]. It has the values of the context that the lock was taken with.
func (h *Handle) Context() context.Context { return h.ctx }

// Release frees the lock. It returns [ErrLockLost] unless the server confirms that the lock was
// held until now. Later calls return the same. On a nil Handle it returns [ErrNotHeld].
func (h *Handle) Release() error {
	if h == nil || h.release == nil {
		return fmt.Errorf("%w: the Handle has no lock", ErrNotHeld)
	}
	return h.release()
}

// LockSession takes a session lock that lasts until its handle is released. See [LockSession].
func (db *DB) LockSession(resource string, opts ...Option) (*Handle, error) {
	return LockSession(db.gormDB, resource, opts...)
}

// TryLockSession takes a session lock, or reports that the name is busy. See [TryLockSession].
func (db *DB) TryLockSession(resource string, opts ...Option) (*Handle, bool, error) {
	return TryLockSession(db.gormDB, resource, opts...)
}
