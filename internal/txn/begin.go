package txn

import (
	"context"
	"database/sql"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// begin starts a transaction that holds the attempt's locks, or leaves nothing behind.
func begin(a *acquire.Attempt) (*Transaction, error) {
	t := &Transaction{Holder: acquire.NewHolder(a, func() bool { return true }), ctx: a.Ctx, config: a.Config, setIsolation: a.Isolation != sql.LevelDefault}
	granted := false
	defer func() {
		if !granted {
			t.Rollback()
		}
	}()
	if err := t.Admit(a, func(locks []lock.Lock) (engine.Answer, error) { return t.try(a, locks) }, t.undoTry); err != nil {
		return nil, err
	}
	t.initial = a.Granted()
	t.EmitHold(a)
	granted = true
	return t, nil
}

// try takes a connection, and sends BEGIN and the locks.
func (t *Transaction) try(a *acquire.Attempt, locks []lock.Lock) (begun engine.Answer, err error) {
	beginner := a.Source
	switch source := a.Source.(type) {
	case *sql.DB:
		if t.conn, err = a.Connect(); err != nil {
			return begun, err
		}
		beginner = t.conn
	case *sql.Conn:
		t.conn, t.borrowed = source, true
	default:
		if engine.Is[engine.LateReleaser](a.Engine) {
			return begun, errUnseenEnd(source)
		}
	}
	ctx, cancel := a.ServerContext()
	defer cancel()
	r := engine.Request{Locks: locks, Unused: t.conn != nil, Isolation: a.Isolation} // another plugin's wrapper may send more than BEGIN
	if begun, err = t.sendBegin(ctx, a, beginner, &r.NoParameters); err != nil || !begun.Granted() {
		return begun, err
	}
	gormx.Attach(t.tx, t)
	answer, err := t.send(ctx, a, r)
	if answer.Code == engine.Granted {
		answer.Code = begun.Code // which may have waited
	}
	return answer, err
}

// sendBegin starts the transaction. database/sql rolls back as soon as BeginTx's context ends,
// which would free the locks under fn, so that context follows ctx only until BEGIN is answered.
// A connector may hold BEGIN back for the lock statement, and then sets deferred.
func (t *Transaction) sendBegin(ctx context.Context, a *acquire.Attempt, beginner gorm.ConnPool, deferred *bool) (answer engine.Answer, err error) {
	var txCtx context.Context
	txCtx, t.interrupt = context.WithCancel(context.WithoutCancel(a.Ctx))
	if len(a.Locks) > 0 && t.conn != nil { // another plugin's wrapper may prepare each statement, and keep it
		txCtx = connector.DeferBegin(txCtx, deferred)
	}
	detach := context.AfterFunc(ctx, t.interrupt)
	begin := func() (err error) {
		t.tx, err = gormx.Begin(txCtx, beginner, &sql.TxOptions{Isolation: a.Isolation})
		return err
	}
	if embedded, ok := a.Engine.(engine.Embedded); ok && t.conn != nil {
		answer, err = embedded.Begin(ctx, a.On(t.conn), a.ServerWait(), begin)
	} else {
		answer, err = engine.Answer{Code: engine.Granted}, begin()
	}
	if !detach() || err != nil {
		return answer, a.Failure(ctx, acquire.StageServer, err)
	}
	return answer, nil
}

// undoTry gives back the connection of a try that was not granted.
func (t *Transaction) undoTry(inDoubt bool) {
	t.releaseConn(t.sendRollback(), inDoubt)
	t.tx = nil
}

func errUnseenEnd(source gorm.ConnPool) error {
	return fmt.Errorf("%w: this engine's locks must be released after the commit, which the plugin cannot see on a %T; "+
		"begin the transaction from a *gorm.DB made after the plugin was registered, and register it before dbresolver, or open the pool with applock.Connector", lock.ErrUnsupported, source)
}
