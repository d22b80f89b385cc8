package engine

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/lock"
)

// Defaults is what most engines do. Each embeds it.
type Defaults struct{}

// Effective implements [Locks].
func (Defaults) Effective(lock.Mode) lock.Mode { return lock.Exclusive }

// Needed implements [Locks].
func (Defaults) Needed(wanted, _ []lock.Lock) []lock.Lock { return wanted }

// CheckLevel implements [Locks].
func (Defaults) CheckLevel(context.Context, Conn) error { return nil }

// EarlyRelease implements [Locks].
func (Defaults) EarlyRelease() (Release, error) {
	return nil, fmt.Errorf("%w: this database holds a lock until its transaction ends", lock.ErrUnsupported)
}

// Connect implements [Transactions].
func (Defaults) Connect(ctx context.Context, db *sql.DB) (*sql.Conn, error) { return db.Conn(ctx) }

// Begin implements [Transactions].
func (Defaults) Begin(_ context.Context, _ Conn, _ time.Duration, begin func() error) (Answer, error) {
	return Answer{Code: Granted}, begin()
}

// Savepoints implements [Transactions].
func (Defaults) Savepoints() Savepoints {
	return Savepoints{"SAVEPOINT ", "ROLLBACK TO SAVEPOINT ", "RELEASE SAVEPOINT "}
}

// CheckOpen implements [Transactions].
func (Defaults) CheckOpen(context.Context, Conn, error) error { return nil }

// Reset implements [Transactions].
func (Defaults) Reset(_ context.Context, _ Conn, e Ended) bool { return e.Clean() }

// CurrentReads implements [RowReader].
func (Defaults) CurrentReads(context.Context, Conn, sql.IsolationLevel, bool) (func(string) (string, bool), error) {
	return nil, nil
}

// AsText implements [RowReader].
func (Defaults) AsText(string) string { return "" }

// Batch implements [Transactions].
func (Defaults) Batch(context.Context, Conn) (connector.Batch, bool) { return connector.Batch{}, false }

// ReleaseQuery implements [Transactions].
func (Defaults) ReleaseQuery([]lock.Key) string { return "" }

// Fold implements [Sessions].
func (Defaults) Fold(key lock.Key) lock.Key { return key }

// CheckPrimary implements [Inspector].
func (Defaults) CheckPrimary(context.Context, Conn) error { return nil }
