package applock

import (
	"context"
	"database/sql"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
)

// These bound a guess on a second connection. It can queue behind DDL that waits for the
// guesser's own transaction, in a cycle that the server cannot see.
const (
	spareConnectionWait = 250 * time.Millisecond
	spareReadWait       = time.Second
)

// guess returns the rows that the plan probably touches. It may be wrong, but must not
// keep the transaction from reading what the previous holder commits.
func (l *rowLocks) guess() ([]model.Row, error) {
	if !l.plan.NeedsRead() || l.takesTheStatementsWord() {
		return l.plan.Presumed, nil
	}
	if l.ctx.Err() != nil {
		return nil, lock.Canceled(l.ctx)
	}
	lookup, err := l.plan.Lookup(l.maxLocks)
	if err != nil {
		return nil, err
	}
	if l.joined != nil && l.traits.ReadFixesSnapshot {
		// Another connection misses the transaction's own writes, so its errors too are
		// left to the check.
		rows, ok := l.readAside(lookup)
		if l.blind = !ok && l.plan.Presumed == nil; !ok || len(rows) == 0 {
			return l.plan.Presumed, nil
		}
		return rows, nil
	}

	var rows []model.Row
	if _, pooled := l.source.(*sql.DB); !pooled {
		rows, err = lookup.Run(l.ctx, l.on(l.source), l.traits.Guess)
		return rows, l.explain(err)
	}
	err = retryStale(l.sqlDB, func() error {
		conn, err := l.connect()
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		ctx, cancel := l.serverContext()
		defer cancel()
		if rows, err = lookup.Run(ctx, l.on(conn), l.traits.Guess); err != nil && ctx.Err() != nil {
			return l.failure(ctx, StageServer, err)
		}
		return l.explain(err)
	})
	if err != nil && l.engine.Classify(err) == engine.Transient {
		return nil, nil // the check will wait its turn
	}
	return rows, err
}

// takesTheStatementsWord reports whether to save the look-up. In a caller's transaction a wrong
// guess cannot be undone, and costs a name taken out of order or after its row's lock.
func (l *rowLocks) takesTheStatementsWord() bool {
	switch {
	case l.joined != nil && l.traits.Serial:
		return true // a read would keep the transaction from waiting for the write lock
	case l.plan.Presumed == nil:
		return false
	case l.joined == nil || l.plan.NamesAreCertain() || (!l.strict && !l.pinsInOpenTransaction()):
		return true
	}
	t := l.plugin.transactionOn(l.joined)
	if t == nil {
		return false
	}
	added, _, _ := t.compare(l.namesOf(l.plan.Presumed))
	return len(added) == 0 && !l.plan.Upsert()
}

// readAside reads on a spare connection, if there is one.
func (l *rowLocks) readAside(lookup model.Lookup) (rows []model.Row, ok bool) {
	if l.sqlDB == nil {
		return nil, false
	}
	if stats := l.sqlDB.Stats(); stats.MaxOpenConnections > 0 && stats.InUse >= stats.MaxOpenConnections {
		return nil, false
	}
	ctx, cancel := context.WithTimeout(l.ctx, spareConnectionWait)
	defer cancel()
	conn, err := l.sqlDB.Conn(ctx)
	if err != nil {
		return nil, false
	}
	defer func() { _ = conn.Close() }()
	ctx, cancel = context.WithTimeout(l.ctx, spareReadWait)
	defer cancel()
	rows, err = lookup.Run(ctx, l.on(conn), l.traits.Guess)
	return rows, err == nil
}
