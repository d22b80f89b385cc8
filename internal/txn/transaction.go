// Package txn takes locks in transactions: it begins one or joins the caller's, acquires the names,
// runs the caller's function, and ends what it began. Package txstate has the rest of their state.
package txn

import (
	"cmp"
	"context"
	"database/sql"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

// Transaction is a database transaction in which the plugin has locked.
type Transaction struct {
	*acquire.Holder
	// Record is replaced if the transaction has to begin again before its first grant.
	*txstate.Record
	// Writes counts GORM's writes, so that a statement can tell whether its hooks made any.
	Writes atomic.Int64
	// Generated are the names made from keys that the database generated here.
	Generated lock.NameSet
	forecast  forecast

	// first is the attempt that began or joined the transaction.
	first *acquire.Attempt
	// interrupt ends the context of a transaction that the plugin began.
	interrupt context.CancelFunc
	// initial are the sorted locks that were taken with BEGIN, which no savepoint can free.
	initial []lock.Lock
	// witness is made by the first Fence.
	witness atomic.Pointer[lock.Key]
	// released is how many names a connector has released with the transaction's end.
	released atomic.Int64
	// acquiring is held for each request.
	acquiring  sync.Mutex
	savepoints savepoints
	calls      calls
	inherited  atomic.Pointer[acquire.Inherited]
}

// On returns the transaction that pool is, or nil if the plugin has not locked in it.
func On(pool gorm.ConnPool) *Transaction {
	t, _ := txstate.Of(pool).Holder().(*Transaction)
	return t
}

// MakeRequest makes a request from the options that apply on a route.
type MakeRequest func(acquire.Options, acquire.Route) (acquire.Request, error)

// NewAttempt starts a request on db, as it is routed. Inside a call's fn it has that call's inherited options.
func NewAttempt(pools *acquire.Pools, options acquire.Options, db *gorm.DB, request MakeRequest) (*acquire.Attempt, error) {
	route, err := pools.Route(db)
	if t := On(route.Joined); t != nil {
		options.Inherited = *cmp.Or(t.inherited.Load(), &options.Inherited)
	}
	r := acquire.Request{Options: options}
	if err == nil {
		r, err = request(options, route)
	}
	a := &acquire.Attempt{Request: r, Route: route, Budget: acquire.NewBudget(db.Statement.Context, r.Timeout)}
	if err != nil {
		return a, err
	}
	return a, checkSources(pools, a, db)
}

// SetInherited sets the options of the requests made in t, and returns the previous ones.
func (t *Transaction) SetInherited(options *acquire.Inherited) *acquire.Inherited {
	return t.inherited.Swap(options)
}

// Conn is the transaction, past GORM's callbacks and statement cache, with the attempt's logger.
func (t *Transaction) Conn(a *acquire.Attempt) engine.Conn {
	return engine.Conn{Pool: t.Raw(), Config: a.Config, Tx: t.Record}
}

// ConnPool is what GORM's statements run on, in a transaction that a began.
func (t *Transaction) ConnPool(a *acquire.Attempt) gorm.ConnPool {
	return gormx.WithCache(t.Raw(), a.Cache)
}

// CheckOpen implements txstate.Holder.
func (t *Transaction) CheckOpen(pool gorm.ConnPool, failure error) error {
	ctx, cancel := lock.CleanupContext(t.first.Ctx)
	defer cancel()
	if t.Pool.Engine.CheckOpen(ctx, t.first.On(pool), failure) != nil {
		return lock.Wrap(txstate.ErrEndedByServer, failure)
	}
	return nil
}

// CurrentReads implements txstate.Holder.
func (t *Transaction) CurrentReads(pool gorm.ConnPool, level sql.IsolationLevel, onlyWrote bool) (func(string) string, error) {
	ctx, cancel := lock.CleanupContext(t.first.Ctx)
	defer cancel()
	rewrite, err := t.Pool.Engine.CurrentReads(ctx, t.first.On(pool), level, onlyWrote)
	if rewrite == nil || err != nil {
		return nil, err
	}
	return func(statement string) string {
		rewritten, current := rewrite(statement)
		if !current {
			t.first.Warn("a transaction took a lock after its first read, and then ran a statement that the plugin cannot make current, " +
				"such as a procedure, a stored function or a view; that reads the old snapshot, and can miss what the last holder committed. Lock before the first read, or use read committed")
		}
		return rewritten
	}, nil
}

// IsStale implements txstate.Holder.
func (t *Transaction) IsStale(err error) bool { return t.Pool.Engine.Classify(err) == engine.Stale }

// LogPanic implements txstate.Holder.
func (t *Transaction) LogPanic(value any) {
	t.first.Config.Logger.Error(t.first.Ctx, "applock: panic at the end of a transaction: %v\n%s", value, debug.Stack())
}
