package txstate

import (
	"context"
	"database/sql"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
)

// BeginWatched begins a caller's transaction, and returns it in a wrapper that sees its end. pin keeps
// the connection until after that, so that locks can be released on it. mayRollBack picks the failures
// that the transaction must remember until it takes a lock.
func BeginWatched(ctx context.Context, db *sql.DB, opts *sql.TxOptions, pin bool, mayRollBack func(error) bool) (_ gorm.Tx, err error) {
	w := &watchedTx{ctx: ctx}
	r := &w.state
	var tx *sql.Tx
	if pin {
		r.conn, tx, err = gormx.BeginPinned(ctx, db, opts)
	} else {
		tx, err = db.BeginTx(ctx, opts)
	}
	if err != nil {
		return nil, err
	}
	if opts != nil {
		r.level = opts.Isolation
	}
	w.Tx, r.watcher, r.mayRollBack = &r.init(tx).own, w, mayRollBack
	forgetAbandoned()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.keep(tx)
	if pin {
		w.watchContext()
	}
	return w, nil
}

// watchContext sees the rollback that database/sql makes by itself when the context ends. A request
// may be under way then, so what the connection holds is in doubt. The caller holds mu.
func (w *watchedTx) watchContext() {
	if w.ctx.Done() == nil || w.stopWatching != nil {
		return
	}
	w.stopWatching = context.AfterFunc(w.ctx, func() {
		defer w.record.logPanic()
		first := w.stop()
		if first {
			_ = w.inner.Rollback()
			w.record.Ended(false, w.ctx.Err())
		}
	})
}

// watchedTx is the wrapper, left on for the whole transaction.
type watchedTx struct {
	*Tx
	state Record
	ctx   context.Context
	// The record's mutex guards these.
	stopWatching func() bool
	ending       bool
}

// Commit implements gorm.TxCommitter.
func (w *watchedTx) Commit() error {
	if err := w.record.verifyBeforeCallersCommit(); err != nil {
		return err
	}
	return w.end(gorm.Tx.Commit, true)
}

// Rollback implements gorm.TxCommitter.
func (w *watchedTx) Rollback() error { return w.end(gorm.Tx.Rollback, false) }

func (w *watchedTx) end(send func(gorm.Tx) error, commit bool) error {
	first := w.stop()
	if !first {
		return send(w.inner) // which refuses
	}
	err := send(w.inner)
	w.record.Ended(commit && err == nil, err)
	return err
}

// stop makes its caller the one that reports the end, unless another is.
func (w *watchedTx) stop() (first bool) {
	w.record.mu.Lock()
	defer w.record.mu.Unlock()
	if w.stopWatching != nil {
		w.stopWatching()
	}
	first, w.ending = !w.ending, true
	return first
}
