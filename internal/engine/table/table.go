// Package table takes locks by writing rows, so that they are as widely valid as the data.
//
// A name has up to three rows:
//
//   - Its own row is written by every holder: by a transaction, which so has the row's lock, and by
//     the start of a lease, which sets leased.
//   - Its lease row has the term. Only the holder's renewals lock it while the lease stands, so
//     no long transaction can hold them up.
//   - Its companion's row has the ID of the last lease. Fence writes it.
//
// Whoever finds leased set must write all three before it has the name. Nothing rests on a read,
// because a node of a cluster may lag, and a cluster checks only writes for conflicts.
package table

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// DefaultName is the table's, unless the user gives one.
const DefaultName = "applock_locks"

// Config is a plugin's choice of table. The zero value is none.
type Config struct {
	Name string
	// KeepServerLocks has each lock taken from the server first.
	KeepServerLocks bool
}

// Engine implements engine.Engine. What it does not replace is about users' rows and savepoints.
type Engine struct {
	engine.Engine
	Config
	*dialect
	table *sqltable.Table
	// db is nil if another plugin hides it.
	db *sql.DB

	// checked says that the table is known to lock its rows.
	checked atomic.Bool
	// snapshots is when the server starts one, once that is known. probing has room for one who finds out.
	snapshots atomic.Int32
	probing   chan struct{}
}

// New returns the engine for the pool db, whose dialect has the engine server.
func New(server engine.Engine, dialector gorm.Dialector, db *sql.DB, config Config) (*Engine, error) {
	t, d, err := open(dialector.Name(), config.Name)
	if err != nil {
		return nil, err
	}
	return &Engine{Engine: server, Config: config, dialect: d, table: t, db: db, probing: make(chan struct{}, 1)}, nil
}

// ID is the key of a name's row, in format 1 of the table. The format never changes.
func ID(key lock.Key) string {
	prefix := ""
	if key.IsCompanion() {
		prefix, key.Name = "p", strings.TrimSuffix(key.Name, lock.Key{}.Companion().Name)
	}
	return prefix + hash(key)
}

// LeaseID is the key of a name's lease row.
func LeaseID(key lock.Key) string { return "l" + hash(key) }

// isLeaseRow is a range of the primary key, as no hexadecimal digit is an l.
const isLeaseRow = "id > 'l' AND id < 'm'"

func hash(key lock.Key) string {
	sum := sha256.Sum256([]byte(key.Principal + "\x00" + key.Name))
	return hex.EncodeToString(sum[:16])
}

// rowsOf lists the rows that change a name's holder, in the order in which they are locked.
func rowsOf(key lock.Key) []string { return []string{ID(key), LeaseID(key), ID(key.Companion())} }

// list spells keys of rows, which have only letters and digits, for SQL.
func list(ids ...string) string { return "'" + strings.Join(ids, "','") + "'" }

func each[T, U any](all []T, f func(T) U) []U {
	mapped := make([]U, len(all))
	for i, one := range all {
		mapped[i] = f(one)
	}
	return mapped
}

// Traits implements engine.Engine.
func (e *Engine) Traits() engine.Traits {
	traits := e.Engine.Traits()
	traits.LocksAreRows, traits.DDLFreesLocks = true, e.ddlCommits
	return traits
}

// Effective implements engine.Locks.
func (*Engine) Effective(lock.Mode) lock.Mode { return lock.Exclusive }

// Needed asks again for all that is wanted, as a rollback to a savepoint undoes a row's write.
func (*Engine) Needed(wanted, _ []lock.Lock) []lock.Lock { return wanted }

// Held looks for the transaction's own write.
func (e *Engine) Held(ctx context.Context, c engine.Conn, granted lock.Lock) (lock.Mode, error) {
	if e.Traits().OneLock || granted.IsWitness() {
		return e.Engine.Held(ctx, c, granted)
	} else if granted.Mode == lock.NoLock {
		return lock.NoLock, nil
	}
	e.noteRead(c)
	found, err := e.keys(ctx, c, fmt.Sprintf("SELECT id FROM {table} WHERE id = '%s' AND holder = %d", ID(granted.Key), c.Tx.Stamp()))
	if len(found) == 0 {
		return lock.NoLock, err
	}
	return lock.Exclusive, err
}

// Reset has nothing to release but the server's locks.
func (e *Engine) Reset(ctx context.Context, c engine.Conn, ended engine.Ended) bool {
	if !e.KeepServerLocks {
		ended.Keys = func() []lock.Key { return nil }
	}
	return e.Engine.Reset(ctx, c, ended)
}

// Batch is only for a server that has nothing to release. On the others a row is not locked by a query.
func (e *Engine) Batch(ctx context.Context, c engine.Conn) (connector.Batch, bool) {
	if e.Traits().LocksOutlive {
		return connector.Batch{}, false
	}
	return e.Engine.Batch(ctx, c)
}

// Sessions returns the server's, which are kept beside the leases.
func (e *Engine) Sessions() (engine.Sessions, error) {
	if !e.KeepServerLocks {
		return nil, fmt.Errorf("%w: with LockTable no session holds a lock", lock.ErrUnsupported)
	}
	return e.Engine.Sessions()
}

// Leases implements engine.Rows.
func (e *Engine) Leases() engine.Leases { return e }

// Explain implements engine.Rows.
func (e *Engine) Explain(err error) error {
	if err != nil && e.outcomeOf(err) == deadlocked && !errors.Is(err, lock.ErrDeadlock) {
		return lock.Wrap(lock.ErrDeadlock, err)
	}
	return err
}

// explainFailure names the remedy for an error of the table's own statements.
func (e *Engine) explainFailure(err error) error {
	if err == nil {
		return nil
	}
	switch e.outcomeOf(err) {
	case readOnly:
		return lock.Wrap(engine.ErrReadOnly, err)
	case unusable:
		return fmt.Errorf("%w: the lock table %s cannot be used; create it with MigrateLocks or LockTableDDL, "+
			"and grant SELECT, INSERT, UPDATE and DELETE on it: %w", lock.ErrInvalid, e.Name, err)
	default:
		return err
	}
}
