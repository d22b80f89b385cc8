package txn

import (
	"context"
	"database/sql"
	"fmt"
	"slices"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

// begin starts a transaction that holds the attempt's locks, or leaves nothing behind.
func begin(a *acquire.Attempt) (Entered, error) {
	t := &Transaction{Holder: acquire.NewHolder(a, func() bool { return true }), first: a}
	granted := false
	defer func() {
		if !granted {
			t.undoTry(false)
			t.Holder.End()
		}
	}()
	result, err := t.Admit(a, func(locks []lock.Lock) (engine.Answer, error) { return t.try(a, locks) }, t.undoTry)
	if err != nil {
		return Entered{Result: result}, err
	}
	t.initial = lock.Normalize(slices.Clone(result.Taken))
	t.EmitHold(a, result)
	granted = true
	return Entered{t, result}, nil
}

// try takes a connection, and sends BEGIN and the locks.
func (t *Transaction) try(a *acquire.Attempt, locks []lock.Lock) (engine.Answer, error) {
	conn, pinned := a.Source.(*sql.Conn)
	if _, pooled := a.Source.(*sql.DB); pooled {
		var err error
		if conn, err = a.Connect(); err != nil {
			return engine.Answer{}, err
		}
	} else if !pinned && a.Traits.LocksOutlive {
		return engine.Answer{}, errUnseenEnd(a.Source)
	}
	ctx, cancel := a.ServerContext()
	defer cancel()
	begun, deferred, err := t.sendBegin(ctx, a, conn, pinned)
	if err != nil || !begun.Granted() {
		return begun, err
	}
	// Another plugin's wrapper may send more than BEGIN.
	answer, err := t.send(ctx, a, engine.Request{Locks: locks, Unused: conn != nil, Isolation: a.Isolation, NoParameters: deferred})
	if answer.Code == engine.Granted {
		answer.Code = begun.Code // which may have waited
	}
	return answer, err
}

// sendBegin starts the transaction on conn or, if that is nil, on another plugin's wrapper.
// database/sql rolls back as soon as BeginTx's context ends, which would free the locks under fn, so
// that context follows ctx only until BEGIN is answered. A connector may hold BEGIN back for the lock
// statement; deferred says so.
func (t *Transaction) sendBegin(ctx context.Context, a *acquire.Attempt, conn *sql.Conn, borrowed bool) (answer engine.Answer, deferred bool, err error) {
	var tx gorm.Tx
	defer func() { t.Record = txstate.Begun(tx, conn, borrowed, a.Isolation, t, a.Traits.Rules) }()
	var txCtx context.Context
	txCtx, t.interrupt = context.WithCancel(context.WithoutCancel(a.Ctx))
	detach := context.AfterFunc(ctx, t.interrupt)
	opts := &sql.TxOptions{Isolation: a.Isolation}
	offer := t.newOffer(a)
	if conn == nil { // the wrapper may prepare each statement, and keep it, so BEGIN is not deferred
		tx, err = gormx.Begin(txCtx, a.Source, opts)
		answer.Code = engine.Granted
	} else {
		if len(a.Locks) > 0 && connector.InUse() {
			if batch, ok := a.Engine.Batch(ctx, a.On(conn)); ok {
				offer.Batch, txCtx = batch, offer.In(txCtx)
			}
		}
		answer, err = a.Engine.Begin(ctx, a.On(conn), a.ServerWait(), func() (err error) {
			tx, err = gormx.Begin(txCtx, conn, opts)
			return err
		})
	}
	inTime := detach()
	if !inTime || err != nil {
		return answer, false, a.Failure(ctx, acquire.StageServer, err)
	}
	offer.Begun = true
	return answer, offer.Accepted, nil
}

// newOffer lets a connector release the locks with COMMIT or ROLLBACK.
func (t *Transaction) newOffer(a *acquire.Attempt) *connector.Offer {
	var keys []lock.Key
	return &connector.Offer{
		Release: func() string {
			keys = t.Keys()
			return a.Engine.ReleaseQuery(keys)
		},
		Released: func() { t.released.Store(int64(len(keys))) },
	}
}

// undoTry gives back the connection of a try that was not granted, if there is one.
func (t *Transaction) undoTry(inDoubt bool) {
	r := t.Record
	if r == nil {
		return
	}
	t.Record = nil
	defer t.interrupt()
	if inDoubt {
		r.MarkInDoubt()
	}
	r.Release(r.SendRollback())
}

func errUnseenEnd(source gorm.ConnPool) error {
	return fmt.Errorf("%w: this engine's locks must be released after the commit, which the plugin cannot see on a %T; "+
		"begin the transaction from a *gorm.DB made after the plugin was registered, and register it before dbresolver, or open the pool with applock.Connector", lock.ErrUnsupported, source)
}
