// Package txn takes locks in transactions: those that it begins and ends itself, and a caller's
// that it joins. It keeps statements out of one that the server has rolled back, and on MySQL it
// watches for the end of each, to release the locks. After a commit it runs the functions that
// wait for it.
package txn

import (
	"context"
	"database/sql"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// Transaction is a database transaction in which the plugin has locked.
type Transaction struct {
	*acquire.Holder
	// Writes counts GORM's writes, so that a statement can tell whether its hooks made any.
	Writes atomic.Int64
	// Generated are the names made from keys that the database generated here, and Reported
	// those that models under ReportOnly would have taken.
	Generated, Reported lock.NameSet

	ctx    context.Context
	tx     gorm.Tx
	config *gorm.Config
	// busy is held for each statement, and acquiring for each request.
	busy, acquiring sync.Mutex
	// borrowed says that conn is the caller's to close.
	borrowed bool
	// These are set if the plugin began the transaction.
	interrupt    context.CancelFunc
	setIsolation bool
	// initial are the locks that were taken with BEGIN, which no savepoint can free.
	initial []lock.Lock

	// endFollows says that the plugin's own code is about to commit, and will call ended if that succeeds.
	endFollows atomic.Bool

	savepoints  savepoints
	afterCommit commitFuncs

	mu sync.Mutex
	// conn is set if the plugin must make the connection fit for reuse afterwards.
	conn      *sql.Conn
	inDoubt   bool
	inherited *acquire.Inherited
	// rollbackCause is why the transaction must not commit.
	rollbackCause error
	// lastErr returns the error, if any, of the last statement; see Verify.
	lastErr func() error
}

// On returns the record of the transaction that pool is, or nil.
func On(pool gorm.ConnPool) *Transaction {
	t, _ := gormx.GuardOf(pool).(*Transaction)
	return t
}

// NewAttempt starts a request on db, as it is routed, with no names yet. Inside a call's fn it has
// that call's inherited options.
func NewAttempt(pools *acquire.Pools, defaults acquire.Options, db *gorm.DB) (*acquire.Attempt, error) {
	route, err := pools.Route(db)
	if t := On(route.Joined); t != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.inherited != nil {
			defaults.Inherited = *t.inherited
		}
	}
	return &acquire.Attempt{Request: acquire.Request{Options: defaults}, Route: route, Budget: acquire.NewBudget(db.Statement.Context, defaults.Timeout)}, err
}

// SetInherited sets the options of the requests made in t, and returns the previous ones.
func (t *Transaction) SetInherited(options *acquire.Inherited) *acquire.Inherited {
	t.mu.Lock()
	defer t.mu.Unlock()
	options, t.inherited = t.inherited, options
	return options
}

// Enter takes the attempt's locks in the caller's transaction or, if there is none, in a new one,
// which the caller must then end.
func Enter(a *acquire.Attempt) (*Transaction, error) {
	if a.Joined == nil {
		return begin(a)
	}
	t, err := Join(a)
	if err != nil {
		return nil, err
	}
	return t, t.Acquire(a)
}

// Run calls fn, with db moved into the transaction that enter gives, and ends what it began. db
// must be the call's own copy.
func Run(a *acquire.Attempt, db *gorm.DB, enter func(*acquire.Attempt) (*Transaction, error), fn func(tx *gorm.DB) error) error {
	return a.Retry(func(a *acquire.Attempt) error {
		t, err := enter(a)
		if err != nil {
			return err
		}
		protected := func() error {
			defer t.SetInherited(t.SetInherited(&a.Inherited))
			if a.Ctx.Err() == nil {
				if err := fn(db.Session(&gorm.Session{})); err != nil {
					return err
				}
			}
			if err := lock.Canceled(a.Ctx); err != nil {
				return err
			}
			return t.Verify()
		}
		if a.Joined != nil {
			return t.nested(a, protected)
		}

		db.Statement.ConnPool = t.ConnPool(a)
		committing := false
		defer func() { a.Final = !committing && !t.Rollback() }()
		if err := protected(); err != nil {
			return err
		}
		committing = true
		return t.Commit()
	})
}

// Conn is the transaction, past GORM's callbacks and statement cache, with the attempt's logger.
func (t *Transaction) Conn(a *acquire.Attempt) engine.Conn {
	return engine.Conn{Pool: t.tx, Config: a.Config, Shared: shared{&t.busy, t}}
}

// ConnPool is what GORM's statements run on, in a transaction that a began.
func (t *Transaction) ConnPool(a *acquire.Attempt) gorm.ConnPool {
	return gormx.WithCache(t.tx, a.Cache)
}
