package applock

import (
	"context"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// WithAppLock runs fn in a transaction that holds the lock on resource.
//
// It begins the transaction, and commits it if fn returns nil. If db is already in one,
// it joins it as a nested db.Transaction would, and the lock lasts until the outermost
// commit or rollback. An error from fn comes back as it is, after a rollback.
//
// fn must do all its reads and writes through tx. db's context is the budget for the
// whole operation: once it ends nothing is committed, but the lock stays until fn returns.
// A failed statement, a lost connection or the end of a caller's transaction can free it
// earlier, and then too nothing is committed, so keep effects outside the database out of fn.
func WithAppLock(db *gorm.DB, resource string, fn func(tx *gorm.DB) error, opts ...Option) error {
	return WithAppLocks(db, []string{resource}, fn, opts...)
}

// WithAppLocks is [WithAppLock] for several names. They are de-duplicated and taken in
// byte order, all or none, so the order of resources does not matter.
func WithAppLocks(db *gorm.DB, resources []string, fn func(tx *gorm.DB) error, opts ...Option) error {
	db, r, cancel, err := callOn(db, resources, opts)
	if err != nil {
		return err
	}
	defer cancel()
	switch {
	case fn == nil:
		return errNilFunc
	case len(r.named) == 0:
		return errNoNames
	case db.DryRun:
		return fn(db)
	}
	return r.run(r.enter, func(t *transaction) error { return fn(t.handle(r, db)) })
}

var (
	errNilFunc = fmt.Errorf("%w: fn is nil", ErrInvalid)
	errNoNames = fmt.Errorf("%w: there is no resource to lock", ErrInvalid)
)

// callOn prepares a call that may begin a transaction. It returns a copy of db that is
// routed to the source, under GORM's default transaction timeout.
func callOn(db *gorm.DB, resources []string, opts []Option) (*gorm.DB, *request, context.CancelFunc, error) {
	if _, err := pluginOf(db); err != nil {
		return nil, nil, nil, err
	}
	db = gormx.OnSource(db)
	r, err := requestFor(db, resources, opts)
	if err != nil {
		return nil, nil, nil, err
	}
	cancel := r.limitTransaction()
	db.Statement.Context = r.ctx
	return db, r, cancel, nil
}

// limitTransaction applies gorm.Config.DefaultTransactionTimeout as db.Begin would.
func (r *request) limitTransaction() (cancel context.CancelFunc) {
	if _, limited := r.ctx.Deadline(); limited || r.joined != nil || r.tracer.DefaultTransactionTimeout <= 0 {
		return func() {}
	}
	r.ctx, cancel = context.WithTimeout(r.ctx, r.tracer.DefaultTransactionTimeout)
	return cancel
}

// run calls body under the locks that enter takes, and ends what it began.
func (r *request) run(enter func() (*transaction, error), body func(*transaction) error) error {
	return r.retrying(func() error {
		t, err := enter()
		if err != nil {
			return err
		}
		protected := func() error {
			outer := t.bequeath(&r.lasting)
			defer t.bequeath(outer)
			if r.ctx.Err() == nil {
				if err := body(t); err != nil {
					return err
				}
			}
			if r.ctx.Err() != nil {
				return lock.Canceled(r.ctx)
			}
			return t.verify()
		}
		if r.joined != nil {
			return t.nested(r, protected)
		}

		returned := false
		defer func() {
			if !returned && !t.rollback() {
				r.retries = 0
			}
		}()
		if err := protected(); err != nil {
			return err
		}
		returned = true
		return t.commit()
	})
}

// handle moves db, the call's own copy, into the transaction.
func (t *transaction) handle(r *request, db *gorm.DB) *gorm.DB {
	if r.joined == nil {
		db.Statement.ConnPool = t.connPool(r)
	}
	return db.Session(&gorm.Session{})
}
