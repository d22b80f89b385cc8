// Package txstate keeps the one record of each open transaction: who began it, whose turn it is,
// its last failure, and what runs at its end.
//
// Neither GORM nor database/sql has a hook for that end. Each way of seeing it (watched.go,
// connector.go, gorm.go, [Record.Poll], and the plugin's own commit) calls [Record.Ended].
package txstate

import (
	"database/sql"
	"slices"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// Beginner is who began a transaction, and so must end it.
type Beginner uint8

// The beginners.
const (
	Caller Beginner = iota
	// GORM begins one around a write.
	GORM
	Plugin
)

// Rules are what a record must know of the engine.
type Rules struct {
	// RollsBackUnseen says that a failed statement can end the transaction without the driver
	// noticing. Later ones would then commit one by one, without the locks.
	RollsBackUnseen bool
	// LocksOutlive says that locks must be released after the transaction's end, which must be seen.
	LocksOutlive bool
	// DDLFreesLocks says that DDL commits the transaction, and so ends its locks unseen.
	DDLFreesLocks bool
	// Embedded says that no network can stall a call, and that open rows do not block the connection.
	Embedded bool
}

// Holder is the side of a transaction that has locks. pool is the transaction or its connection.
type Holder interface {
	// CheckOpen returns an error if the transaction has not survived failure.
	CheckOpen(pool gorm.ConnPool, failure error) error
	// CurrentReads is the engine's, and gets the transaction's isolation level.
	CurrentReads(pool gorm.ConnPool, level sql.IsolationLevel, onlyWrote bool) (rewrite func(string) string, err error)
	// IsStale reports whether a statement has failed because of the transaction's snapshot.
	IsStale(err error) bool
	// Reset removes what outlives the transaction, and reports whether the connection is fit for reuse.
	Reset(pool gorm.ConnPool, failed, inDoubt bool) (fit bool)
	// End is called last.
	End()
	// LogPanic reports a panic that cannot go on to the caller.
	LogPanic(value any)
}

// Record is an open transaction.
type Record struct {
	// These are set before the record is shared.
	tx    gorm.Tx
	own   Tx
	db    *sql.DB
	level sql.IsolationLevel
	// watcher is set if the transaction comes from a watched pool, and viaConnector if from a connector.
	watcher      *watchedTx
	viaConnector bool
	// mayRollBack picks the failures to remember while there is no holder.
	mayRollBack func(error) bool

	stamp atomic.Int64
	// turn is held for each statement.
	turn sync.Mutex

	mu      sync.Mutex
	begunBy Beginner
	// write is the statement around which GORM began the transaction.
	write *gorm.Statement
	// kept are the keys under which the record stays listed until it has ended.
	kept    []gorm.Tx
	oneKept [1]gorm.Tx
	ended   bool
	holder  Holder
	rules   Rules
	// conn is set if the connection is the plugin's to check afterwards and, unless borrowed, to close.
	conn              *sql.Conn
	borrowed, inDoubt bool
	// failure is the last error that the server has not been asked about. pending gives that of a
	// statement whose rows may still be open.
	failure error
	pending func() error
	// cause is why the transaction must not commit.
	cause      error
	snapshot   snapshot
	savepoints savepoints
	asking     bool
	// sharing is set once the transaction travels in a context.
	sharing *sharing
}

// open lists the records, as GORM has no place for what belongs to a transaction. A sync.Map would
// cost every write more allocations.
var open = struct {
	sync.RWMutex
	records map[gorm.Tx]listed
}{records: map[gorm.Tx]listed{}}

type listed struct {
	*Record
	users int
}

func txOf(pool gorm.ConnPool) (gorm.Tx, bool) {
	pool, _ = gormx.Unwrap(pool)
	tx, ok := pool.(gorm.Tx)
	return tx, ok
}

// Of returns the record of the transaction that pool is, or nil.
func Of(pool gorm.ConnPool) *Record {
	tx, ok := txOf(pool)
	if !ok {
		return nil
	}
	open.RLock()
	defer open.RUnlock()
	return open.records[tx].Record
}

// Ref keeps a record listed until Done.
type Ref struct {
	*Record
	key gorm.Tx
}

// Use returns the record of the transaction that pool is, and makes one if it has none. Its Record
// is nil if pool is no transaction.
func Use(config *gorm.Config, pool gorm.ConnPool) Ref {
	tx, ok := txOf(pool)
	if !ok {
		return Ref{}
	}
	r := Of(tx)
	if r == nil && connector.InUse() {
		r = ofConnector(gormx.SQLDB(config, tx), tx)
	}
	if r == nil {
		r = new(Record).init(tx)
	}
	return Ref{list(tx, r), tx}
}

// Begun makes the record of a transaction that the plugin has begun on conn, which may be nil. tx
// is nil if BEGIN failed, and the record is then only for giving conn back.
func Begun(tx gorm.Tx, conn *sql.Conn, borrowed bool, level sql.IsolationLevel, h Holder, rules Rules) *Record {
	r := Of(tx) // another plugin's wrapper may have used a watched pool
	if r == nil {
		r = (&Record{conn: conn, borrowed: borrowed, level: level}).init(tx)
	} else if r.watcher != nil {
		r.watcher.stop()
		r.watcher = nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.begunBy, r.holder, r.rules = Plugin, h, rules
	if tx != nil {
		r.keep(tx)
	}
	return r
}

func (r *Record) init(tx gorm.Tx) *Record {
	r.tx, r.own.inner, r.own.record, r.kept = tx, tx, r, r.oneKept[:0]
	return r
}

// list adds a user to the record of tx, which is r unless there already is one.
func list(tx gorm.Tx, r *Record) *Record {
	open.Lock()
	defer open.Unlock()
	entry := open.records[tx]
	if entry.users == 0 {
		entry.Record = r
	}
	entry.users++
	open.records[tx] = entry
	return entry.Record
}

func unlist(tx gorm.Tx) {
	open.Lock()
	defer open.Unlock()
	entry := open.records[tx]
	entry.users--
	if entry.users > 0 {
		open.records[tx] = entry
	} else {
		delete(open.records, tx)
	}
}

// Done ends the use.
func (ref Ref) Done() { unlist(ref.key) }

// keep leaves r listed until it has ended. The caller holds mu.
func (r *Record) keep(tx gorm.Tx) {
	if !r.ended && !slices.Contains(r.kept, tx) {
		r.kept = append(r.kept, tx)
		list(tx, r)
	}
}

var errEnded = lock.Wrap(lock.ErrNoTransaction, sql.ErrTxDone)

// Hold makes h the transaction's holder, unless it has one. It returns the one that it has.
func (ref Ref) Hold(h Holder, rules Rules) (Holder, error) {
	r := ref.Record
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ended {
		return nil, errEnded
	}
	if r.holder == nil {
		r.holder, r.rules = h, rules
	}
	if r.watcher != nil {
		r.watcher.watchContext()
	}
	r.keep(ref.key)
	return r.holder, nil
}

// Holder returns nil if nothing has locked in the transaction, or r is nil.
func (r *Record) Holder() Holder {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.holder
}

// BegunBy says who began the transaction.
func (r *Record) BegunBy() Beginner {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.begunBy
}

// Watched reports whether every end of the transaction is seen, while its connection is still there.
func (r *Record) Watched() bool { return r.watcher != nil || r.viaConnector || r.BegunBy() == Plugin }

// Raw is the transaction, past GORM's statement cache and the plugin's wrapper.
func (r *Record) Raw() gorm.Tx { return r.tx }

// Level is the isolation level that the transaction began with, as far as that was seen.
func (r *Record) Level() sql.IsolationLevel { return r.level }
