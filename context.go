package applock

import (
	"context"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/txn"
)

// JoinContext is an option of [New] for services whose layers pass only a context. Every transaction
// that the plugin begins then travels in its context: that of [Run], tx.Statement.Context in
// [WithAppLock] and its relatives, and those of package once and the middleware.
//
// Whatever is done on the same database with that context is done in that transaction:
// db.WithContext(ctx), gorm.G, Raw and Exec, reads that dbresolver would send to a replica,
// [AfterCommit] and further locks. Transaction and Begin nest in it, with a savepoint. A statement
// in another transaction on that database is [ErrInvalid], and so is a session lock. Once the transaction has ended, a statement fails with
// an error that matches sql.ErrTxDone; use [Detach] for work that outlives it.
//
// Goroutines that share the context take turns for each statement, and for nested calls that lock
// one name. A statement fails if rows stay open for five seconds. If a nested call fails after another
// goroutine has used the transaction, all of that is rolled back.
//
// The plugin wraps GORM's ConnPool under this option, and so sees every commit: AfterCommit works in
// your own transactions too.
//
// ConnPool is then no *sql.DB, nor a *sql.Tx in a transaction that you begin. db.DB() still works,
// but SQL that you send through it does not join. A table with dbresolver Sources of its own counts
// as another database: its statements do not join, and there is one warning. Give it only Replicas.
func JoinContext() Option {
	return pluginSetting("JoinContext", func(c *config) { c.JoinContext = true })
}

// BindContext is an option of [New] for a service that keeps the transaction in the context under a
// key of its own. For each transaction that the plugin begins, bind returns a context with tx under
// that key. [Run] passes that context on, and it is tx.Statement.Context in [WithAppLock] and its relatives.
//
// Code that begins a transaction on db without looking at the key commits separately, unless the plugin has [JoinContext].
//
// The plugin cannot read your key. To lock in a transaction that your own code has begun, pass Run that transaction as db.
func BindContext(bind func(ctx context.Context, tx *gorm.DB) context.Context) Option {
	if bind == nil {
		return invalidOption("BindContext(nil)")
	}
	return pluginSetting("BindContext", func(c *config) { c.BindContext = bind })
}

// Run is [WithAppLock] for code that passes only a context: fn's context has the transaction. [Also]
// adds names. Under the context of another Run on the same database it nests in that one's transaction.
//
// It returns [ErrInvalid] unless the plugin has [JoinContext] or [BindContext].
func Run(ctx context.Context, db *gorm.DB, resource string, fn func(ctx context.Context) error, opts ...Option) error {
	p, err := pluginOf(db)
	switch {
	case err != nil:
		return err
	case !p.locker.Defaults.Binds():
		return fmt.Errorf("%w: Run needs JoinContext or BindContext on New, or fn's statements would run outside its transaction", ErrInvalid)
	case ctx == nil:
		return fmt.Errorf("%w: the context is nil", ErrInvalid)
	case fn == nil:
		return errNilFunc
	}
	db = db.WithContext(ctx)
	txn.JoinContext(db)
	return WithAppLock(db, resource, func(tx *gorm.DB) error { return fn(tx.Statement.Context) }, opts...)
}

// Detach returns a context with the values and the deadline of ctx, but not its transactions. Use it
// for work that must not be rolled back, such as an audit record of a failure, or that goes on after
// the commit. Such work needs a connection of its own.
func Detach(ctx context.Context) context.Context { return txn.Detach(ctx) }
