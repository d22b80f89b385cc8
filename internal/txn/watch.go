package txn

import (
	"context"
	"database/sql"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/dialect"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/txstate"
)

// Watcher wraps the pools of one gorm.Open where the plugin must see a caller's Begin or Commit.
type Watcher struct {
	// pins says that locks must be released after the commit, and joins that JoinContext is on.
	pins, joins bool
}

// Watch wraps db's own pool, if the engine or the options need that.
func Watch(db *gorm.DB, e engine.Engine, joins bool) (*Watcher, error) {
	w := &Watcher{pins: e.Traits().LocksOutlive, joins: joins}
	if w.pins || joins {
		db.ConnPool = w.wrap(db.ConnPool)
	}
	// Past that size a Create is a Transaction, in whose hooks AfterCommit must still work.
	if w.pins || joins || db.CreateBatchSize > 0 {
		db.Statement.ConnPool = w.wrap(db.Statement.ConnPool)
	}
	if queries := db.Callback().Query(); joins && queries.Get(gormx.ResolveCallback) != nil {
		// Without the same Before, GORM would sort the old callback last, and keep that.
		return w, queries.Before("*").Replace(gormx.ResolveCallback, w.afterResolver(queries.Get(gormx.ResolveCallback)))
	}
	return w, nil
}

// afterResolver wraps the pool that db.Clauses(dbresolver.Write) picks, on which a Transaction may follow.
func (w *Watcher) afterResolver(resolve gormx.Callback) gormx.Callback {
	return func(db *gorm.DB) {
		resolve(db)
		if db.Statement.Dest == nil { // no statement is running
			db.Statement.ConnPool = w.wrap(db.Statement.ConnPool)
		}
	}
}

// BeforeWrite wraps a pool that dbresolver has had since before the plugin was registered.
func (w *Watcher) BeforeWrite(stmt *gorm.Statement) {
	if w.pins {
		stmt.ConnPool = w.wrap(stmt.ConnPool)
	}
}

// wrap leaves alone a pool whose connector sees enough.
func (w *Watcher) wrap(pool gorm.ConnPool) gorm.ConnPool {
	return gormx.WrapDB(pool, func(db *sql.DB) gorm.ConnPool {
		if connector.Serves(db) && !w.joins {
			return db
		}
		return watchedPool{db, w}
	})
}

type watchedPool struct {
	*sql.DB
	watcher *Watcher
}

// Wrapped implements gormx.Wrapper.
func (p watchedPool) Wrapped() gorm.ConnPool { return p.DB }

// GetDBConn implements gorm.GetDBConnector.
func (p watchedPool) GetDBConn() (*sql.DB, error) { return p.DB, nil }

// BeginTx implements gorm.ConnPoolBeginner.
func (p watchedPool) BeginTx(ctx context.Context, opts *sql.TxOptions) (gorm.ConnPool, error) {
	w := p.watcher
	if c := inContext(ctx); c != nil && w.joins {
		c = c.on(p.DB)
		if c != nil {
			return c.nest(ctx)
		}
	}
	if !w.pins && !w.joins && !gormx.BeginsBatches() {
		return gormx.Begin(ctx, p.DB, opts)
	}
	return txstate.BeginWatched(ctx, p.DB, opts, w.pins, dialect.MayRollBack)
}
