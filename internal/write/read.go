package write

import (
	"errors"
	"fmt"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// BeforeRead takes the locks of a query's scopes.
func (l *Locker) BeforeRead(db *gorm.DB) {
	if db.Statement.SQL.Len() > 0 { // Raw can be a write that returns rows
		countWrite(db.Statement)
	}
	if len(scopesOf(db.Statement)) > 0 && !db.DryRun {
		if db.Error == nil {
			_ = db.AddError(l.lockScopes(db))
		}
		gormx.FailRow(db)
	}
	beforeReload(db)
}

func (l *Locker) lockScopes(db *gorm.DB) error {
	a, err := l.attemptFor(db, nil)
	if err != nil {
		return err
	}
	if a.Joined == nil {
		return fmt.Errorf("%w: a read's Lock would end with the read; use WithAppLock", lock.ErrNoTransaction)
	}
	_, err = txn.Enter(a)
	return err
}

// Read wraps the callback that sends a query. Before a locking read in a transaction it takes the
// names of the rows, as a writer that holds a name may be about to lock its row.
func (l *Locker) Read(next gormx.Callback) gormx.Callback {
	return func(db *gorm.DB) {
		stmt := db.Statement
		defer l.follow(db, model.Read)
		locking, ok := stmt.Clauses["FOR"].Expression.(clause.Locking)
		if !ok || db.DryRun || db.Error != nil || !gormx.InTransaction(db) || !locksModelsRows(stmt, locking) {
			next(db)
			return
		}
		m, err := l.enforced(stmt, l.declarationFor(stmt, model.Read))
		if _, reloading := db.Get(reloadKey); m != nil && !reloading {
			defer gormx.OnWhere(stmt, true, func(where clause.Clause) clause.Clause {
				if db.Error == nil {
					where, err = l.lockRows(db, m, locking, where)
					_ = db.AddError(err)
				}
				return where
			})()
		}
		next(db)
		if err != nil {
			gormx.FailRow(db)
		}
	}
}

// locksModelsRows is false for a query that locks another table, or reads from a subquery.
func locksModelsRows(stmt *gorm.Statement, locking clause.Locking) bool {
	of := locking.Table.Name
	return (of == "" || of == clause.CurrentTable || of == stmt.Table) && (stmt.TableExpr == nil || !strings.HasPrefix(strings.TrimSpace(stmt.TableExpr.SQL), "("))
}

// lockRows takes the names of a locking read, and returns its WHERE.
func (l *Locker) lockRows(db *gorm.DB, m *model.Model, locking clause.Locking, where clause.Clause) (clause.Clause, error) {
	a, err := l.attemptFor(db, nil)
	if err != nil {
		return where, err
	}
	rows := &rowLocks{Attempt: a, statement: true}
	if rows.plan, err = m.Plan(db.Statement, model.Read, nil); err != nil {
		return where, err
	}
	how := strings.ToUpper(locking.Strength + " " + locking.Options)
	if strings.Contains(how, "SHARE") {
		rows.exclusiveAs = lock.Shared
	}
	rows.t, err = txn.Join(a)
	if errors.Is(err, lock.ErrUnsupported) {
		return where, nil
	} else if err != nil {
		return where, err
	}
	enter := func() error {
		_, err := rows.enter(a)
		return err
	}
	narrowed, mayFail := where, !model.IsPlainRead(db.Statement)
	switch skips := strings.Contains(how, "SKIP"); {
	case skips || strings.Contains(how, "NOWAIT"):
		narrowed, err = rows.enterWithoutWaiting(db.Statement, where, skips)
	case mayFail:
		err = rows.t.Savepoint(a, enter)
	default:
		err = enter()
	}
	// The row locks keep every writer off the rows. So a read that cannot have names runs without them.
	failedAlone := mayFail && rows.lookupErr != nil && errors.Is(err, rows.lookupErr)
	if errors.Is(err, lock.ErrTooManyLocks) || errors.Is(err, lock.ErrUnsupported) ||
		((failedAlone || errors.Is(err, lock.ErrStaleSnapshot)) && a.Engine.Classify(err) == engine.Other) {
		return where, rows.t.Verify()
	}
	return narrowed, err
}

var errBusy = errors.New("a name is busy")

// enterWithoutWaiting takes the names of a read with NOWAIT or, if it skips, with SKIP LOCKED. That
// leaves out the rows of a busy name as it does locked rows.
func (l *rowLocks) enterWithoutWaiting(stmt *gorm.Statement, where clause.Clause, skips bool) (clause.Clause, error) {
	own := stmt.Clauses["WHERE"]
	defer func() { stmt.Clauses["WHERE"] = own }()
	var free model.AllOf
	for {
		var busy engine.Answer
		// On PostgreSQL the savepoint gives back the row locks of a try whose names are busy.
		err := l.t.Savepoint(l.Attempt, func() (err error) {
			busy, err = l.tryRows()
			if err == nil && !busy.Granted() {
				return errBusy
			}
			return err
		})
		switch {
		case err == nil && skips && l.plan.ByCondition() && l.checked.FindsAllRows() && !model.HasOffset(stmt):
			return model.Narrow(where, l.checked.Among(l.stored.Rows), l.checked.NeedsBrackets()), nil
		case !errors.Is(err, errBusy):
			return stmt.Clauses["WHERE"], err
		case !skips || busy.Code != engine.TimedOut:
			return where, l.Refusal(acquire.StageServer, busy)
		}
		var without clause.Expression
		if !l.Traits.OneLock {
			without = l.checked.Without(l.Locks[busy.At].Name, l.stored.Rows)
		}
		if without == nil {
			return model.Narrow(where, gorm.Expr("1 = 0"), true), nil
		}
		free = append(free, without)
		stmt.Clauses["WHERE"] = model.Narrow(where, free, true)
	}
}

// tryRows reads the rows with the statement's own row locks, and takes their names if they are free.
func (l *rowLocks) tryRows() (answer engine.Answer, err error) {
	_ = l.ask(nil)
	if l.Traits.OneLock { // its one lock comes before any read
		if answer, err := l.t.AcquireIfFree(l.Attempt); err != nil || !answer.Granted() {
			return answer, err
		}
	}
	if l.plan.ByCondition() {
		if l.checked, err = l.plan.Lookup(l.Engine, "FOR"); err != nil {
			return answer, err
		}
		if err := l.read(engine.Plain); err != nil {
			return answer, err
		}
	}
	if err := l.ask(l.names()); err != nil {
		return answer, err
	}
	return l.t.AcquireIfFree(l.Attempt)
}
