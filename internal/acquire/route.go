package acquire

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/dialect"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/queue"
)

// Pool is what the plugin keeps for one *sql.DB.
type Pool struct {
	DB     *sql.DB // nil if another plugin's wrapper hides it
	Engine engine.Engine
	Traits engine.Traits
	// queues has one for each owner. They are the same, unless transactions share one lock.
	queues  [2]*queue.Queue
	holders sync.Map // *Holder to a func() bool that says whether it is still open
	// SourcesVerdict is set once it is known whether the pool shares its locks with dbresolver's other sources.
	SourcesVerdict atomic.Pointer[error]
	warnings       sync.Map // messages that have been logged
}

func newPool(db *sql.DB, e engine.Engine) *Pool {
	p := &Pool{DB: db, Engine: e, Traits: e.Traits()}
	byName := queue.New(e.Effective, false)
	p.queues = [...]*queue.Queue{engine.Transaction: byName, engine.Session: byName}
	if p.Traits.OneLock {
		p.queues[engine.Transaction] = queue.New(e.Effective, true)
	}
	return p
}

// oneLock reports whether one lock of that owner stands for all names.
func (p *Pool) oneLock(owner engine.Owner) bool {
	return p.Traits.OneLock && owner == engine.Transaction
}

func (a *Attempt) queue() *queue.Queue { return a.queues[a.Owner] }

// HasSpareConnection reports whether the pool could give one now without waiting.
func (p *Pool) HasSpareConnection() bool {
	if p.DB == nil {
		return false
	}
	stats := p.DB.Stats()
	return stats.MaxOpenConnections == 0 || stats.InUse < stats.MaxOpenConnections
}

// Pools is a plugin's pools. The zero value is ready.
type Pools struct {
	// Comparing is held while dbresolver's sources are compared.
	Comparing sync.Mutex
	Table     dialect.Table
	known     sync.Map
}

type poolKey struct {
	db      *sql.DB
	dialect string
}

// Route is where a *gorm.DB sends its statements.
type Route struct {
	*Pool
	// Source is a *sql.DB, a caller's *sql.Conn or transaction, or another plugin's wrapper.
	Source gorm.ConnPool
	// Joined is Source, if that is a transaction.
	Joined gorm.Tx
	// Cache is the statement cache, under PrepareStmt.
	Cache  *gorm.PreparedStmtDB
	Config *gorm.Config
}

// Route returns db's route.
func (p *Pools) Route(db *gorm.DB) (Route, error) {
	r := Route{Config: db.Config}
	r.Source, r.Cache = gormx.Unwrap(db.Statement.ConnPool)
	if _, inTransaction := r.Source.(gorm.TxCommitter); inTransaction {
		var ok bool
		r.Joined, ok = r.Source.(gorm.Tx)
		if !ok {
			return r, fmt.Errorf("%w: the transaction is a %T, which does not implement gorm.Tx", lock.ErrUnsupported, r.Source)
		}
	}
	key := poolKey{gormx.SQLDB(db.Config, r.Source), db.Name()}
	known, ok := p.known.Load(key)
	if !ok {
		e, err := dialect.WithTable(db, key.db, p.Table)
		if err != nil {
			return r, err
		}
		known, _ = p.known.LoadOrStore(key, newPool(key.db, e))
	}
	r.Pool = known.(*Pool)
	return r, nil
}

// On sends SQL to a connection, and traces it through the route's logger.
func (r Route) On(conn gorm.ConnPool) engine.Conn { return engine.Conn{Pool: conn, Config: r.Config} }

// Warn logs a message, once for the pool.
func (r Route) Warn(message string) {
	_, warned := r.warnings.LoadOrStore(message, true)
	if !warned {
		r.Config.Logger.Warn(context.Background(), "applock: %s", message)
	}
}

// Borrow calls use with a connection of the pool.
func (r Route) Borrow(ctx context.Context, use func(engine.Conn) error) error {
	return gormx.RetryBadConn(r.DB, func() error {
		conn, err := r.DB.Conn(ctx)
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		return use(r.On(conn))
	})
}
