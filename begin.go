package applock

import (
	"context"
	"database/sql"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
)

// begin starts a transaction that holds the request's locks, or leaves nothing behind.
func (r *request) begin() (_ *transaction, err error) {
	t := &transaction{holder: holder{pool: r.pool}, plugin: r.plugin, ctx: r.ctx, server: r.on(nil), setIsolation: r.isolation != sql.LevelDefault}
	granted := false
	defer func() {
		if !granted {
			t.rollback()
		}
	}()
	err = r.observed(func() (bool, error) {
		return r.admit(&t.holder, func() (engine.Answer, error) { return t.try(r) }, t.abandon)
	})
	if err != nil {
		return nil, err
	}
	t.announce(r)
	granted = true
	return t, nil
}

// try takes a connection, and sends BEGIN and the locks.
func (t *transaction) try(r *request) (begun engine.Answer, err error) {
	beginner := r.source
	switch source := r.source.(type) {
	case *sql.DB:
		if t.conn, err = r.connect(); err != nil {
			return begun, err
		}
		beginner = t.conn
	case *sql.Conn:
		t.conn, t.borrowed = source, true
	default:
		if r.traits.OutlivesTransaction {
			return begun, errUnseenEnd(source)
		}
	}
	ctx, cancel := r.serverContext()
	defer cancel()
	if begun, err = t.open(ctx, r, beginner); err != nil || begun.Code < engine.Granted {
		return begun, err
	}
	t.server.Pool = t.tx
	r.plugin.holders.Store(t.tx, t)
	answer, err := t.send(ctx, r, r.locks, false)
	if answer.Code == engine.Granted {
		return begun, err // which may have waited
	}
	return answer, err
}

// open sends BEGIN. database/sql rolls back as soon as BeginTx's context ends, which would
// free the locks under fn, so that context follows ctx only until BEGIN is answered.
func (t *transaction) open(ctx context.Context, r *request, beginner gorm.ConnPool) (answer engine.Answer, err error) {
	var txCtx context.Context
	txCtx, t.interrupt = context.WithCancel(context.WithoutCancel(r.ctx))
	detach := context.AfterFunc(ctx, t.interrupt)
	begin := func() (err error) {
		t.tx, err = gormx.Begin(txCtx, beginner, &sql.TxOptions{Isolation: r.isolation})
		return err
	}
	if t.conn == nil {
		err = begin()
	} else {
		answer, err = r.engine.Begin(ctx, r.on(t.conn), r.serverWait(), begin)
	}
	if !detach() || err != nil {
		return answer, r.failure(ctx, StageServer, err)
	}
	return answer, nil
}

func errUnseenEnd(source gorm.ConnPool) error {
	return fmt.Errorf("%w: this engine's locks must be released after the commit, which the plugin cannot see on a %T; "+
		"begin the transaction from a *gorm.DB made after the plugin was registered, and register it before dbresolver", ErrUnsupported, source)
}
