package applock

import (
	"database/sql"
	"fmt"
	"sync"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/queue"
)

// pool is what the plugin keeps for one *sql.DB.
type pool struct {
	sqlDB  *sql.DB // nil if another plugin's wrapper hides it
	engine engine.Engine
	traits *engine.Traits
	queue  *queue.Queue

	mu       sync.Mutex
	sessions chan struct{} // see sessionSlots
}

type poolKey struct {
	db      *sql.DB
	dialect string
}

// route is where a *gorm.DB sends its statements.
type route struct {
	*pool
	// source is a *sql.DB, a caller's *sql.Conn or transaction, or another plugin's wrapper.
	source gorm.ConnPool
	// joined is source, if that is a transaction.
	joined gorm.Tx
	// prepared is the statement cache, under PrepareStmt.
	prepared *gorm.PreparedStmtDB
}

func (p *Plugin) routeOf(db *gorm.DB) (route, error) {
	var r route
	r.source, r.prepared = gormx.Unwrap(db.Statement.ConnPool)
	if _, inTransaction := r.source.(gorm.TxCommitter); inTransaction {
		var ok bool
		if r.joined, ok = r.source.(gorm.Tx); !ok {
			return r, fmt.Errorf("%w: the transaction is a %T, which does not implement gorm.Tx", ErrUnsupported, r.source)
		}
	}

	key := poolKey{gormx.SQLDB(db.Config, r.source), db.Name()}
	known, ok := p.pools.Load(key)
	if !ok {
		e, err := engine.New(key.dialect)
		if err != nil {
			return r, err
		}
		known, _ = p.pools.LoadOrStore(key, &pool{sqlDB: key.db, engine: e, traits: e.Traits(), queue: queue.New(e.Effective, e.Traits().Serial)})
	}
	r.pool = known.(*pool)
	return r, nil
}
