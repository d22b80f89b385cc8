package txn

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"iter"
	"reflect"
	"sync"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// txContext is a context with a transaction.
type txContext struct {
	// Context has what BindContext's function has added to before.
	context.Context
	before context.Context
	t      *Transaction
	a      *acquire.Attempt
	pool   gorm.ConnPool
	// sources are the other pools that are on the same database.
	sources func() map[*sql.DB]bool
}

// txKey is a string that never changes: applockgin copies the value to a gin.Context, which hides other keys.
const txKey = "applock:transaction"

func (c *txContext) Value(key any) any {
	if key == txKey {
		return c
	}
	return c.Context.Value(key)
}

// inContext returns the innermost transaction of ctx, or nil.
func inContext(ctx context.Context) *txContext {
	c, _ := ctx.Value(txKey).(*txContext)
	return c
}

// on returns c or the next outer transaction, whichever is on one of the pools.
func (c *txContext) on(pools iter.Seq[*sql.DB]) *txContext {
	for ; c != nil; c = inContext(c.before) {
		for db := range pools {
			if db == c.a.DB || c.sources()[db] {
				return c
			}
		}
	}
	return nil
}

// Bind puts t in the context of a statement that runs in it, if the options ask for that.
func (t *Transaction) Bind(a *acquire.Attempt, stmt *gorm.Statement) {
	if !a.JoinContext && a.BindContext == nil {
		return
	}
	t.Share()
	c := &txContext{Context: stmt.Context, before: stmt.Context, t: t, a: a, pool: stmt.ConnPool}
	db := gormx.Reset(stmt.DB) // as the statement's own handle changes
	c.sources = sync.OnceValue(func() map[*sql.DB]bool {
		all := map[*sql.DB]bool{}
		for pool := range gormx.StandsFor(db, a.DB) {
			all[pool] = true
		}
		return all
	})
	if a.BindContext != nil {
		tx := gormx.Reset(db)
		c.Context = cmp.Or(a.BindContext(c.before, tx), c.before)
		tx.Statement.Context = c
	}
	stmt.Context = c
}

var (
	errContextsTxDone = fmt.Errorf("applock: the context's transaction has ended; pass applock.Detach(ctx) to work that outlives it: %w", sql.ErrTxDone)
	errHiddenPool     = fmt.Errorf("%w: another plugin has replaced the statement's pool before it could join the context's transaction; register applock last", lock.ErrUnsupported)
)

// JoinContext moves db's statement into its context's transaction on the same database, unless it has one of its own.
func JoinContext(db *gorm.DB) {
	c := inContext(db.Statement.Context)
	if c == nil || db.Error != nil {
		return
	}
	if gormx.InTransaction(db) {
		if _, real := db.Statement.ConnPool.(gorm.Tx); !real {
			_ = db.AddError(errHiddenPool)
		}
	} else if found := c.on(gormx.Sources(db)); found != nil {
		_ = db.AddError(found.check())
		db.Statement.ConnPool = found.pool
	}
	gormx.FailRow(db)
}

// check returns why the transaction takes no more statements, if so.
func (c *txContext) check() error {
	if gormx.CheckTx(c.t.Raw()) == nil {
		return nil
	}
	return lock.Wrap(errContextsTxDone, c.t.Verify())
}

// Detach returns ctx without its transactions.
func Detach(ctx context.Context) context.Context {
	if inContext(ctx) == nil {
		return ctx
	}
	return detached{ctx}
}

type detached struct{ context.Context }

// Value leaves out what each transaction has added. The key that BindContext's function uses is not known.
func (d detached) Value(key any) any {
	value := d.Context.Value(key)
	for c := inContext(d.Context); c != nil; c = inContext(c.before) {
		if same(value, c.Value(key)) {
			value = c.before.Value(key)
		}
	}
	return value
}

func same(a, b any) bool {
	if a == nil || reflect.ValueOf(a).Comparable() {
		return a == b
	}
	return reflect.DeepEqual(a, b)
}
