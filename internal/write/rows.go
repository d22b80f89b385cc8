package write

import (
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// rowLocks takes the names of the rows that a plan touches. Which rows those are is sure
// only under the locks, so it guesses (guess.go), locks, and checks (check.go).
type rowLocks struct {
	// Attempt is the current request, which is replaced as names are added.
	*acquire.Attempt
	// named are the locks that the caller spelled out.
	named []lock.Lock
	plan  *model.Plan
	// exclusiveAs replaces the templates' Exclusive.
	exclusiveAs lock.Mode
	// alwaysPin has the check take row locks even where the names keep the rows still.
	alwaysPin bool
	// statement: the names are those of a model's own statement, and not of a call that asks for them.
	statement bool
	// early: the plan is from before the hooks, and another will follow.
	early bool
	// repeatable: the write can be rolled back and sent again, so the check need not rule out every miss.
	repeatable bool

	t *txn.Transaction
	// untouched says that t has read and written none of the caller's tables yet.
	untouched bool
	// stored are the rows: guessed at first, then as checked.
	stored model.Found
	held   []lock.Lock
	// checked is the look-up of the last check, made after so many writes. pinned says that it
	// took row locks.
	checked model.Lookup
	writes  int64
	pinned  bool
	// lookupErr is the last failure of a look-up that is none of the plugin's errors.
	lookupErr error
}

// minRestarts is how often rows may move under a request that does not wait.
const minRestarts = 3

// enter is txn.Enter for the caller's names and those of the rows.
func (l *rowLocks) enter(a *acquire.Attempt) (entered txn.Entered, err error) {
	l.Attempt, l.t, l.checked = a, nil, model.Lookup{}
	if a.Joined != nil {
		if l.t, err = txn.Join(a); err != nil {
			return entered, err
		}
	}
	if err := l.guess(); err != nil {
		return entered, err
	}
	for restarts := 0; ; restarts++ {
		// Rows that keep moving are caught by keeping the names that they had.
		if restarts < 2 || len(l.held) > l.MaxLocks/2 {
			l.held = nil
		}
		if err := l.ask(slices.Concat(l.named, l.names(), l.held)); err != nil {
			return entered, err
		}
		if entered, err = l.take(); err != nil {
			return entered, err
		}
		l.t, l.held, l.untouched = entered.Transaction, l.Locks, entered.Untouched()
		if covered, err := l.settle(); covered || err != nil {
			return entered, err
		}
		if l.Left() == 0 && restarts >= minRestarts {
			return entered, l.Refusal(acquire.StageServer, engine.Answer{Code: engine.TimedOut})
		}
	}
}

// take sends the current request. A locking read locks its rows in an order of its own, which the order
// of the names must not overrule.
func (l *rowLocks) take() (txn.Entered, error) {
	if l.statement && l.plan.Kind() == model.Read {
		result, err := l.t.AcquireTogether(l.Attempt)
		return txn.Entered{Transaction: l.t, Result: result}, err
	}
	return txn.Enter(l.Attempt)
}

// ask makes locks the current request.
func (l *rowLocks) ask(locks []lock.Lock) (err error) {
	l.Attempt, err = l.ForLocks(locks)
	return err
}

// resume starts the timeout again where it was when so much had been spent.
func (l *rowLocks) resume(spent time.Duration) { l.Attempt = l.Within(l.Resumed(spent)) }

// settle checks the guess under its locks. If names are missing and not free, a transaction of its
// own is rolled back, so that all are taken in order; a caller's can only add them.
func (l *rowLocks) settle() (covered bool, err error) {
	defer func() {
		if (!covered || err != nil) && l.Joined == nil {
			l.t.Rollback()
		}
	}()
	if !l.plan.NeedsRead() {
		return true, nil
	}
	return l.cover(l.Joined != nil)
}

// confirm takes the names that plan has beyond those of the first. Unless it may wait for them,
// it reports whether they were free.
func (l *rowLocks) confirm(plan *model.Plan, mayWait bool) (covered bool, err error) {
	l.plan, l.early = plan, false
	if !plan.NeedsRead() {
		l.stored = model.Found{Rows: plan.Presumed}
		return l.add(mayWait)
	}
	lookup, err := plan.Lookup(l.Engine)
	if err != nil {
		return false, err
	}
	// A hook or another plugin may have changed the conditions, or the rows with a write of its own.
	if lookup.Equal(l.checked) && l.t.Writes.Load() == l.writes {
		return l.add(mayWait)
	}
	if l.pinsWhenOpen() && !l.Traits.OneLock && !lookup.Equal(l.checked) && len(l.stored.Rows) == 0 {
		// The check will lock the rows, and their names must come first.
		l.stored, _ = l.peek(lookup)
		if covered, err := l.add(mayWait); !covered || err != nil {
			return false, err
		}
	}
	return l.cover(mayWait)
}

// cover checks and adds names until none is missing. If new rows keep coming, it locks those that it
// has found. Unless it may wait, it stops at a name that is not free.
func (l *rowLocks) cover(mayWait bool) (covered bool, err error) {
	for rounds := 0; ; rounds++ {
		if err := l.check(rounds > minRestarts); err != nil || len(l.missing()) == 0 {
			return err == nil, err
		}
		if !mayWait && l.Traits.FirstReadFixesSnapshot && !l.untouched && !l.pinned {
			return false, nil // the check has left a snapshot, which would be older than the new names
		}
		if covered, err := l.add(mayWait); !covered || err != nil || l.pinned {
			return covered, err
		}
	}
}

func (l *rowLocks) limit() model.Limit {
	limit := model.Limit{Names: l.MaxLocks}
	if l.t != nil && l.skipsGenerated() {
		limit.Exempt = l.t.Generated.Has
	}
	return limit
}

// skipsGenerated reports whether names made from new keys are free. In another table they may be old.
func (l *rowLocks) skipsGenerated() bool { return l.statement && l.plan.OnOwnTable() }

func (l *rowLocks) names() []lock.Lock { return l.namesOf(l.stored.Rows) }

func (l *rowLocks) namesOf(rows []model.Row) []lock.Lock { return l.withOptions(l.plan.Locks(rows)) }

func (l *rowLocks) withOptions(names []lock.Lock) []lock.Lock {
	if l.t != nil && l.skipsGenerated() {
		names = withoutGenerated(l.t, names)
	}
	for i := range names {
		names[i].Principal = l.Principal
		if names[i].Mode == lock.Exclusive {
			names[i].Mode = l.exclusiveAs
		}
	}
	return names
}

func (l *rowLocks) missing() []lock.Lock { return lock.Missing(l.names(), l.held) }

// add takes the missing names in the open transaction, and reports whether it has.
func (l *rowLocks) add(mayWait bool) (added bool, err error) {
	missing := l.missing()
	if len(missing) == 0 {
		return true, nil
	}
	if err := l.ask(missing); err != nil {
		return false, err
	}
	if mayWait && l.Joined != nil {
		_, err = l.take()
	} else if mayWait {
		_, err = l.t.Acquire(l.Attempt)
	} else if answer, err := l.t.AcquireIfFree(l.Attempt); err != nil || !answer.Granted() {
		return false, err
	}
	if err == nil {
		l.held = lock.Normalize(slices.Concat(l.held, missing))
	}
	return err == nil, err
}
