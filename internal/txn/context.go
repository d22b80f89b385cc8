package txn

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"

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
	// pools are those on the same database. callbacks are the same for all handles of one gorm.Open.
	pools     func() map[*sql.DB]bool
	callbacks gormx.Registrar
	// nested counts the transactions that were begun under the context, and have not ended.
	nested atomic.Int64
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

// on returns c or the next outer transaction, whichever is on the pool's database.
func (c *txContext) on(pool *sql.DB) *txContext {
	for c != nil && pool != c.a.DB && !c.pools()[pool] {
		c = inContext(c.before)
	}
	return c
}

// Bind puts t in the context of a statement that runs in it, if the options ask for that.
func (t *Transaction) Bind(a *acquire.Attempt, stmt *gorm.Statement) {
	if !a.Binds() {
		return
	}
	t.Share()
	db := stmt.WithContext(stmt.Context) // a copy, as the statement changes
	c := &txContext{Context: stmt.Context, before: stmt.Context, t: t, a: a, pool: stmt.ConnPool, callbacks: db.Callback().Create(),
		pools: sync.OnceValue(func() map[*sql.DB]bool { return gormx.SameDatabase(db, a.DB) })}
	if a.BindContext != nil {
		tx := gormx.Reset(db)
		c.Context = cmp.Or(a.BindContext(c.before, tx), c.before)
		tx.Statement.Context = c
	}
	stmt.Context = c
}

var (
	errContextsTxDone  = fmt.Errorf("applock: the context's transaction has ended; pass applock.Detach(ctx) to work that outlives it: %w", sql.ErrTxDone)
	errTwoTransactions = fmt.Errorf("%w: the statement is in one transaction, and its context has another on the same database; "+
		"begin with db.WithContext(ctx) to nest in that one, or pass applock.Detach(ctx) to stay apart", lock.ErrInvalid)
	errHiddenPool = fmt.Errorf("%w: another plugin has replaced the statement's pool before it could join the context's transaction; register applock last", lock.ErrUnsupported)
)

// JoinContext moves db's statement into its context's transaction on the same database.
func JoinContext(db *gorm.DB) {
	c := inContext(db.Statement.Context)
	if c == nil || db.Error != nil || db.Statement.ConnPool == c.pool {
		return
	}
	_ = db.AddError(c.join(db))
	gormx.FailRow(db)
}

func (c *txContext) join(db *gorm.DB) error {
	own, _ := gormx.Unwrap(db.Statement.ConnPool)
	_, inTransaction := own.(gorm.Tx)
	if !inTransaction && gormx.InTransaction(db) {
		return errHiddenPool
	}
	switch found := c.on(gormx.SourceOf(db)); {
	case found == nil:
		if !inTransaction && c.callbacks == gormx.Registrar(db.Callback().Create()) {
			c.a.Warn("dbresolver has sent a statement to a source of its table's own, which counts as another database; it ran outside the context's transaction")
		}
	case !inTransaction:
		db.Statement.ConnPool = found.pool
		return found.check()
	// A transaction of another type is another plugin's wrapper around this one.
	case own != gorm.ConnPool(found.t.Raw()) && reflect.TypeOf(own) == reflect.TypeOf(found.t.Raw()):
		return cmp.Or(found.check(), errTwoTransactions)
	}
	return nil
}

// InContext reports whether the attempt's context has a transaction on its database.
func InContext(a *acquire.Attempt) bool { return inContext(a.Ctx).on(a.DB) != nil }

// InContextOf is [InContext] for db's context and database.
func InContextOf(db *gorm.DB) bool {
	c := inContext(db.Statement.Context)
	return c != nil && c.on(gormx.SourceOf(db)) != nil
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
		if same(value, c.Value(key)) && !same(value, c.before.Value(key)) {
			return nil // and not the earlier value, which may be the same transaction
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
