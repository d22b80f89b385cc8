package write

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"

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
	var orderErr error
	look := func() {
		if rows.plan, err = d.Model.Plan(stmt, kind, l.catalog(db)); err == nil {
			names, err = rows.predict()
		}
		if err == nil && rows.t != nil {
			var total int
			total, orderErr = rows.t.Foretell(names)
			err = rows.refusalInTransaction(names, total, gormx.InDefaultTransaction(db))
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
	if err == nil && rows.t != nil && !rows.plan.Guards(rows.stored.Rows) {
		rows.t.NoteUnguardedRows()
	}
	if orderErr != nil {
		a.EmitFor(acquire.Event{Kind: acquire.EventOrder, Locks: names, Err: orderErr})
	}
	a.EmitFor(acquire.Event{Kind: acquire.EventReport, Locks: names, Err: err})
	return err != nil || rows.stored.Count > 0
}

// predict returns the names of the plan, and the refusal that they would meet. It changes nothing
// for the transaction.
func (l *rowLocks) predict() (_ []lock.Lock, err error) {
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
	_, err = l.With(names)
	return names, err
}

// refusalInTransaction is the refusal that names would meet in a transaction that then has so many.
// wouldBegin says that under locks the plugin would have begun that itself.
func (l *rowLocks) refusalInTransaction(names []lock.Lock, total int, wouldBegin bool) error {
	added, _, _ := l.t.Compare(names)
	if err := l.CheckCount(total); err != nil || len(added) == 0 || wouldBegin || l.AllowStale {
		return err
	}
	return l.Engine.CheckLevel(l.Ctx, l.t.Conn(l.Attempt))
}

// locksRows matches SQL that keeps row locks, as a write or a locking read does.
var locksRows = regexp.MustCompile(`(?i)\b(insert|update|delete|merge|replace|call|exec|execute|for\s+share|lock\s+in|updlock|xlock)\b`)

// follow sees a statement that has run and has no model locks, while some model only reports. The rows that
// it has locked can be part of a deadlock, and may be those of a model that does have locks.
func (l *Locker) follow(db *gorm.DB, kind model.Kind) {
	stmt := db.Statement
	if (!l.ReportAll && len(l.ReportOnly) == 0) || db.Error != nil || db.DryRun || len(scopesOf(stmt)) > 0 ||
		!locksRows.MatchString(stmt.SQL.String()) || l.declarationFor(stmt, kind).Model != nil {
		return
	}
	a, err := l.attemptFor(db, nil)
	if err != nil || len(a.Observers) == 0 {
		return
	}
	if owner := l.Models.OnTable(stmt.Table); owner != nil && l.reportsOnly(owner) && kind != model.Read && stmt.Context.Value(SkipKey{}) == nil {
		a.EmitFor(acquire.Event{Kind: acquire.EventReport, Err: fmt.Errorf("%w: it goes to table %s, but not through %s; write through that model, "+
			"or declare the same AppLocks", lock.ErrBypass, stmt.Table, owner.Name)})
	}
	if a.Joined == nil {
		return
	}
	if t, err := txn.Join(a); err == nil {
		t.NoteUnguardedRows()
	}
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
	if err := takeOneLock(l.Attempt, l.t); err != nil {
		return found, err
	}
	err = l.inSavepoint(false, run)
	return found, err
}
