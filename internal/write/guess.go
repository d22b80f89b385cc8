package write

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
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

// guess finds the rows that the plan probably touches. It may be wrong, but must not keep the
// transaction from reading what the previous holder commits.
func (l *rowLocks) guess() error {
	l.stored = model.Found{Rows: l.plan.Presumed}
	if !l.plan.NeedsRead() || l.canSkipLookup() {
		return nil
	}
	if err := lock.Canceled(l.Ctx); err != nil {
		return err
	}
	lookup, err := l.plan.Lookup(l.Engine)
	if err != nil || lookup.Claims() || (lookup.Picks() && l.Joined == nil) { // workers that claim rows would all guess the same
		return err
	}
	found, err := l.peek(lookup)
	harmless := l.Joined == nil || l.Traits.FirstReadFixesSnapshot || errors.Is(err, lock.ErrTooManyLocks)
	switch {
	case err == nil && len(found.Rows) > 0:
		l.stored = found
	case err == nil:
	case !harmless || errors.Is(err, lock.ErrTimeout) || errors.Is(err, lock.ErrCanceled):
		return err
	case l.early && (l.Joined == nil || errors.Is(err, lock.ErrTooManyLocks)) && l.Engine.Classify(err) != engine.Transient:
		// Hooks and other plugins have yet to complete the statement.
		l.plan, l.stored = l.plan.Postponed(), model.Found{}
	case errors.Is(err, lock.ErrTooManyLocks):
		return err
	}
	return nil // any other error is left to the check
}

// canSkipLookup reports whether to go by what the statement says. In a caller's transaction a wrong
// guess cannot be undone, and costs a name taken out of order or after its row's lock.
func (l *rowLocks) canSkipLookup() bool {
	switch {
	case l.Joined != nil && l.Traits.OneLock:
		return true // a read would keep the transaction from waiting for the write lock
	case l.plan.Presumed == nil:
		return false
	case l.Joined == nil || l.plan.NamesAreCertain() || (!l.Strict && !l.pinsWhenOpen()):
		return true
	}
	added, _, _ := l.t.Compare(l.names())
	return len(added) == 0 && !l.plan.Upsert()
}

// peek runs a look-up before its names are held.
func (l *rowLocks) peek(lookup model.Lookup) (found model.Found, err error) {
	lookup = lookup.WithoutPicking()
	run := func(ctx context.Context, c engine.Conn) error {
		found, err = lookup.Run(ctx, c, engine.Guess, l.limit())
		return err
	}
	_, pooled := l.Source.(*sql.DB)
	switch {
	case l.t != nil && l.Traits.FirstReadFixesSnapshot:
		ranApart := onSpareConnection(l.Attempt, run)
		if !ranApart {
			err = l.readAndUndo(run)
		}
	case l.t != nil:
		_ = run(l.Ctx, l.t.Conn(l.Attempt))
	case pooled:
		err = l.onPool(run)
		return found, err
	default:
		_ = run(l.Ctx, l.On(l.Source))
	}
	return found, l.explain(err)
}

func (l *rowLocks) onPool(run func(context.Context, engine.Conn) error) error {
	return gormx.RetryBadConn(l.DB, func() error {
		conn, err := l.Connect()
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		ctx, cancel := l.ServerContext()
		defer cancel()
		err = run(ctx, l.On(conn))
		if err != nil && ctx.Err() != nil {
			return l.Failure(ctx, acquire.StageServer, err)
		}
		return l.explain(err)
	})
}

// onSpareConnection reports whether there was one, and run has succeeded on it. It does not see the
// transaction's own writes.
func onSpareConnection(a *acquire.Attempt, run func(context.Context, engine.Conn) error) bool {
	if !a.HasSpareConnection() {
		return false
	}
	ctx, cancel := context.WithTimeout(a.Ctx, spareConnectionWait)
	defer cancel()
	conn, err := a.ConnectWithin(ctx)
	if err != nil {
		return false
	}
	defer func() { _ = conn.Close() }()
	ctx, cancel = context.WithTimeout(a.Ctx, spareReadWait)
	defer cancel()
	return run(ctx, a.On(conn)) == nil
}

// readAndUndo rolls a plain read back. That drops its snapshot, but only if the transaction has used no table yet.
func (l *rowLocks) readAndUndo(run func(context.Context, engine.Conn) error) error {
	if l.Traits.LocksAreRows {
		l.t.NoteRead()
	}
	l.t.NoteUndoneRead()
	return l.inSavepoint(true, run)
}

// inSavepoint keeps a failure of run, or with undo all that it did, from the transaction. No other
// goroutine's statement gets in between, as that would be undone too.
func (l *rowLocks) inSavepoint(undo bool, run func(context.Context, engine.Conn) error) error {
	c, statements := l.On(l.t.Raw()), l.Engine.Savepoints()
	send := func(statement string) (err error) {
		if statement != "" {
			_, err = c.Exec(l.Ctx, statement+"applock_lookup")
		}
		return err
	}
	return l.t.InTurn(func() error {
		if err := send(statements.Set); err != nil {
			return err
		}
		err := run(l.Ctx, c)
		var undoErr error
		if err != nil || undo {
			undoErr = send(statements.RollbackTo)
		}
		return errors.Join(err, cmp.Or(undoErr, send(statements.Release)))
	})
}

// catalog reads about the table of db's statement, in its transaction if it has one, as that may
// have its own search path and temporary tables.
func (l *Locker) catalog(db *gorm.DB) model.Catalog {
	return func(read func(context.Context, engine.RowReader, engine.Conn) error) error {
		a, err := l.attemptFor(db, nil)
		if err != nil {
			return err
		}
		run := func(ctx context.Context, c engine.Conn) error { return read(ctx, a.Engine, c) }
		if a.Joined == nil {
			return run(a.Ctx, a.On(a.Source))
		} else if a.Traits.FirstReadFixesSnapshot && onSpareConnection(a, run) {
			return nil
		}
		t, err := txn.Join(a)
		if err == nil {
			err = takeOneLock(a, t)
		}
		if err != nil {
			return err
		}
		t.NoteRead()
		return run(a.Ctx, t.Conn(a))
	}
}

// takeOneLock comes before a read that a write will follow, if the engine has one lock for all names.
// After the read, the write could not wait for it.
func takeOneLock(a *acquire.Attempt, t *txn.Transaction) error {
	if !a.Traits.OneLock {
		return nil
	}
	answer, err := a.Engine.Acquire(a.Ctx, t.Conn(a), engine.Request{Wait: a.ServerWait(), Joined: true})
	if err == nil && !answer.Granted() {
		return a.Refusal(acquire.StageServer, answer)
	}
	return err
}
