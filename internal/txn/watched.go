package txn

import (
	"context"
	"database/sql"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
)

// watchedPool lets the plugin see the end of every transaction, on an engine whose
// locks outlive it. GORM has no commit hook.
type watchedPool struct {
	*sql.DB
	prober engine.RollbackProber
	config *gorm.Config
}

// Watch wraps a pool so that the end of its transactions is seen, if the engine needs that.
func Watch(e engine.Engine, config *gorm.Config, pool gorm.ConnPool) gorm.ConnPool {
	if !engine.Is[engine.LateReleaser](e) {
		return pool
	}
	return gormx.WrapDB(pool, func(db *sql.DB) gorm.ConnPool {
		if connector.Serves(db) {
			return db
		}
		return watchedPool{db, e.(engine.RollbackProber), config}
	})
}

// Wrapped implements gormx.Wrapper.
func (p watchedPool) Wrapped() gorm.ConnPool { return p.DB }

// GetDBConn implements gorm.GetDBConnector.
func (p watchedPool) GetDBConn() (*sql.DB, error) { return p.DB, nil }

// BeginTx implements gorm.ConnPoolBeginner. It pins the connection, so that the locks
// can be released on it after the commit.
func (p watchedPool) BeginTx(ctx context.Context, opts *sql.TxOptions) (gorm.ConnPool, error) {
	w := &watchedTx{db: p.DB, prober: p.prober, config: p.config}
	err := acquire.RetryBadConn(p.DB, func() (err error) {
		if w.conn, err = p.Conn(ctx); err != nil {
			return err
		}
		if w.Tx, err = w.conn.BeginTx(ctx, opts); err != nil {
			_ = w.conn.Close()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if ctx.Done() != nil {
		// database/sql rolls back by itself when ctx ends. A request may be under way,
		// so what the connection holds is in doubt.
		w.stopWatching = context.AfterFunc(ctx, func() {
			if w.ending.CompareAndSwap(false, true) {
				_ = w.Tx.Rollback()
				w.release(false, ctx.Err())
			}
		})
	}
	return w, nil
}

type watchedTx struct {
	*sql.Tx
	db           *sql.DB
	conn         *sql.Conn
	stopWatching func() bool
	ending       atomic.Bool

	prober   engine.RollbackProber
	config   *gorm.Config
	failures connector.Failures
}

// GetDBConn implements gorm.GetDBConnector.
func (w *watchedTx) GetDBConn() (*sql.DB, error) { return w.db, nil }

// Commit implements gorm.TxCommitter.
func (w *watchedTx) Commit() error {
	if t := On(w); t != nil {
		if err := t.verifyBeforeCallersCommit(); err != nil {
			return err
		}
	}
	return w.end((*sql.Tx).Commit, true)
}

// Rollback implements gorm.TxCommitter.
func (w *watchedTx) Rollback() error { return w.end((*sql.Tx).Rollback, false) }

func (w *watchedTx) end(send func(*sql.Tx) error, commit bool) error {
	if !w.ending.CompareAndSwap(false, true) {
		return send(w.Tx) // which refuses
	}
	if w.stopWatching != nil {
		w.stopWatching()
	}
	err := send(w.Tx)
	w.release(commit && err == nil, err)
	return err
}

func (w *watchedTx) release(committed bool, endErr error) {
	if t := On(w); t != nil {
		t.ended(committed, endErr)
	} else {
		_ = w.conn.Close()
	}
}
