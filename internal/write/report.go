package write

import (
	"cmp"
	"context"
	"errors"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// report runs a write exactly as plain GORM does, and tells the observers what it would have locked
// or why it would have been refused. It returns whether the write may have met stored rows.
func (l *Locker) report(db *gorm.DB, kind model.Kind, d model.Declaration, next gormx.Callback) (metStoredRows bool) {
	stmt := db.Statement
	a, err := l.attemptFor(db, nil)
	if len(a.Observers) == 0 {
		next(db)
		return true // which saves noting keys that nothing would report
	}
	rows := &rowLocks{Attempt: a, statement: true}
	var names []lock.Lock
	look := func() {
		if rows.plan, err = d.Model.Plan(stmt, kind); err == nil {
			names, err = rows.predict(gormx.InDefaultTransaction(db))
		}
	}
	if err = cmp.Or(err, d.Err); err == nil {
		err = d.Model.CheckForm(stmt, kind)
	}
	switch {
	case err != nil:
	case kind == model.Create || !d.Model.HasFields():
		look()
	default:
		defer gormx.OnWhere(stmt, stmt.AllowGlobalUpdate, func(where clause.Clause) clause.Clause {
			if db.Error == nil && !gormx.LacksConditions(stmt) {
				look()
			}
			return where
		})()
	}
	next(db)
	a.EmitFor(acquire.Event{Kind: acquire.EventReport, Locks: names, Err: err})
	return err != nil || rows.stored.Count > 0
}

// predict returns the names of the plan, and the refusal that they would meet. It changes nothing
// for the transaction. wouldBegin says that under locks the plugin would have begun that itself.
func (l *rowLocks) predict(wouldBegin bool) (_ []lock.Lock, err error) {
	var joinErr error
	l.stored.Rows = l.plan.Presumed
	if l.Joined != nil {
		l.t, joinErr = txn.Join(l.Attempt)
		if joinErr != nil {
			return l.names(), joinErr
		}
	}
	if l.plan.NeedsRead() {
		if l.stored, err = l.lookUnnoticed(); err != nil {
			return nil, err
		}
	}
	names := l.names()
	if _, err := l.With(names); err != nil || l.t == nil {
		return names, err
	}
	added, _, _ := l.t.Compare(names)
	if err := l.CheckCount(l.t.Reported.Add(added) + len(l.t.Keys())); err != nil {
		return names, err
	}
	if len(added) > 0 && !wouldBegin && !l.AllowStale {
		return names, l.Engine.CheckLevel(l.Ctx, l.t.Conn(l.Attempt))
	}
	return names, nil
}

var errNoSpareConnection = errors.New("applock: the pool had no spare connection to look the rows up")

// lookUnnoticed runs the look-up so that neither it nor its failure affects the transaction.
func (l *rowLocks) lookUnnoticed() (found model.Found, err error) {
	lookup, err := l.plan.Lookup(l.Engine)
	if err != nil {
		return found, err
	}
	lookup = lookup.WithoutRowLocks()
	if l.t == nil || l.Traits.FirstReadFixesSnapshot {
		return l.peek(lookup)
	}
	run := func(ctx context.Context, c engine.Conn) error {
		found, err = lookup.WithoutPicking().Run(ctx, c, engine.Guess, l.limit())
		return err
	}
	if l.Traits.GuessSeesUncommitted { // where many errors end the transaction, savepoint or not
		if !onSpareConnection(l.Attempt, run) && err == nil {
			err = errNoSpareConnection
		}
		return found, err
	}
	if l.Traits.OneLock {
		// After a read, the write could not wait for the write lock that it is about to take.
		answer, err := l.Engine.Acquire(l.Ctx, l.t.Conn(l.Attempt), engine.Request{Wait: l.ServerWait(), Joined: true})
		if err != nil {
			return found, err
		} else if !answer.Granted() {
			return found, l.Refusal(acquire.StageServer, answer)
		}
	}
	err = l.inSavepoint(false, run)
	return found, err
}
