package write

import (
	"context"
	"database/sql"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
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
	if !l.plan.NeedsRead() || l.canSkipLookup() {
		return l.plan.Presumed, nil
	}
	if l.Ctx.Err() != nil {
		return nil, lock.Canceled(l.Ctx)
	}
	lookup, err := l.plan.Lookup(l.MaxLocks)
	if err != nil {
		return nil, err
	}
	if l.Joined != nil && engine.Is[engine.SnapshotReader](l.Engine) {
		// Another connection misses the transaction's own writes, so its errors too are
		// left to the check.
		rows, ok := l.readAside(lookup)
		if l.blind = !ok && l.plan.Presumed == nil; !ok || len(rows) == 0 {
			return l.plan.Presumed, nil
		}
		return rows, nil
	}

	var rows []model.Row
	if _, pooled := l.Source.(*sql.DB); !pooled {
		rows, err = lookup.Run(l.Ctx, l.On(l.Source), l.Engine.Read(engine.Guess))
		return rows, l.explain(err)
	}
	err = acquire.RetryBadConn(l.DB, func() error {
		conn, err := l.Connect()
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		ctx, cancel := l.ServerContext()
		defer cancel()
		if rows, err = lookup.Run(ctx, l.On(conn), l.Engine.Read(engine.Guess)); err != nil && ctx.Err() != nil {
			return l.Failure(ctx, acquire.StageServer, err)
		}
		return l.explain(err)
	})
	if err != nil && l.Engine.Classify(err) == engine.Transient {
		return nil, nil // the check will wait its turn
	}
	return rows, err
}

// canSkipLookup reports whether to save the look-up. In a caller's transaction a wrong
// guess cannot be undone, and costs a name taken out of order or after its row's lock.
func (l *rowLocks) canSkipLookup() bool {
	switch {
	case l.Joined != nil && engine.Is[engine.Embedded](l.Engine):
		return true // a read would keep the transaction from waiting for the write lock
	case l.plan.Presumed == nil:
		return false
	case l.Joined == nil || l.plan.NamesAreCertain() || (!l.Strict && !l.pinsInOpenTransaction()):
		return true
	}
	t := txn.On(l.Joined)
	if t == nil {
		return false
	}
	added, _, _ := t.Compare(l.namesOf(l.plan.Presumed))
	return len(added) == 0 && !l.plan.Upsert()
}

// readAside reads on a spare connection, if there is one.
func (l *rowLocks) readAside(lookup model.Lookup) (rows []model.Row, ok bool) {
	if !l.HasSpareConnection() {
		return nil, false
	}
	ctx, cancel := context.WithTimeout(l.Ctx, spareConnectionWait)
	defer cancel()
	conn, err := l.DB.Conn(ctx)
	if err != nil {
		return nil, false
	}
	defer func() { _ = conn.Close() }()
	ctx, cancel = context.WithTimeout(l.Ctx, spareReadWait)
	defer cancel()
	rows, err = lookup.Run(ctx, l.On(conn), l.Engine.Read(engine.Guess))
	return rows, err == nil
}
