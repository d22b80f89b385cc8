package write

import (
	"errors"
	"slices"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// rowLocks takes the names of the rows that a plan touches. Which rows those are is sure
// only under the locks, so it guesses (guess.go), locks, and checks.
type rowLocks struct {
	*acquire.Attempt
	// named are the locks that the caller spelled out.
	named []lock.Lock
	plan  *model.Plan
	// exclusiveAs replaces the templates' Exclusive.
	exclusiveAs lock.Mode
	// alwaysPin has the check take row locks even where the names keep the rows still.
	alwaysPin bool

	// stored are the rows: guessed at first, then as checked.
	stored []model.Row
	// blind says that no guess could be made.
	blind bool
	held  []lock.Lock
	// checked is the plan's look-up at the last check, made after so many writes.
	checked model.Lookup
	writes  int64
}

// minRestarts is how often rows may move under a request that does not wait.
const minRestarts = 3

// enter is txn.Enter for the caller's names and those of the rows.
func (l *rowLocks) enter(a *acquire.Attempt) (t *txn.Transaction, err error) {
	l.Attempt = a
	if l.stored, err = l.guess(); err != nil {
		return nil, err
	}
	for restarts := 0; ; restarts++ {
		// Rows that keep moving are caught by keeping the names that they had.
		if restarts < 2 || len(l.held) > l.MaxLocks/2 {
			l.held = nil
		}
		if l.Request, err = l.With(slices.Concat(l.named, l.names(), l.held)); err != nil {
			return nil, err
		}
		if t, err = txn.Enter(a); err != nil {
			return nil, err
		}
		l.held = l.Locks
		if covered, err := l.settle(t); covered || err != nil {
			return t, err
		}
		if l.Left() == 0 && restarts >= minRestarts {
			return nil, l.Refusal(acquire.StageServer, engine.Answer{Code: engine.TimedOut})
		}
	}
}

// settle checks the guess under its locks. If names are missing, a transaction of its own
// is rolled back, so that all are taken in order; a caller's can only add them.
func (l *rowLocks) settle(t *txn.Transaction) (covered bool, err error) {
	defer func() {
		if (!covered || err != nil) && l.Joined == nil {
			t.Rollback()
		}
	}()
	switch {
	case !l.plan.NeedsRead():
		return true, nil
	case l.Joined != nil || engine.Is[engine.Embedded](l.Engine):
		return true, l.cover(t)
	default:
		err := l.check(t, l.verifyLocksRows())
		return len(l.missing()) == 0, err
	}
}

// confirm takes the names that plan, made just before the SQL, has beyond the first.
func (l *rowLocks) confirm(t *txn.Transaction, plan *model.Plan) error {
	l.plan = plan
	if !plan.NeedsRead() {
		l.stored = plan.Presumed
		return l.addMissing(t)
	}
	lookup, err := plan.Lookup(l.MaxLocks)
	if err != nil {
		return err
	}
	// A hook may have changed the conditions, or the rows with a write of its own.
	if err := l.addMissing(t); err != nil || (lookup.Equal(l.checked) && t.Writes.Load() == l.writes) {
		return err
	}
	return l.cover(t)
}

// cover checks and adds names, in a transaction that goes on, until none is missing.
func (l *rowLocks) cover(t *txn.Transaction) error {
	for {
		pinned := l.pinsInOpenTransaction()
		if err := l.check(t, pinned); err != nil || len(l.missing()) == 0 {
			return err
		}
		if err := l.addMissing(t); err != nil || pinned {
			return err
		}
	}
}

func (l *rowLocks) verifyLocksRows() bool { return l.Engine.Read(engine.Verify) != engine.Read{} }

// pinsInOpenTransaction reports whether only a locking read is current in a transaction that
// may have read before.
func (l *rowLocks) pinsInOpenTransaction() bool {
	return l.verifyLocksRows() || engine.Is[engine.SnapshotReader](l.Engine)
}

// check reads the rows under the locks. A row cannot move while one of its names is held
// exclusively, so only others need row locks. Those come last where they can: a row lock
// taken before its name can deadlock with the name's holder.
func (l *rowLocks) check(t *txn.Transaction, pin bool) (err error) {
	if l.checked, err = l.plan.Lookup(l.MaxLocks); err != nil {
		return err
	}
	l.writes = t.Writes.Load()
	unguarded := func() bool { return l.alwaysPin || l.exclusiveAs != lock.Exclusive || !l.plan.Guards(l.stored) }
	lookup := l.checked
	if pin && engine.Is[engine.SnapshotReader](l.Engine) && lookup.HasSubquery() {
		// A locking read still takes its subqueries from the snapshot, unlike the write. The
		// guess was current, so its rows stay in.
		if l.blind {
			return lock.Wrap(lock.ErrStaleSnapshot, errStaleSubquery)
		}
		if lookup, err = l.plan.Lookup(l.MaxLocks, l.stored...); err != nil {
			return err
		}
	}
	if !pin && (l.alwaysPin || !unguarded()) {
		if err := l.read(t, lookup, engine.Read{}); err != nil || len(l.missing()) > 0 || !unguarded() {
			return err
		}
	}
	switch {
	case l.plan.Upsert():
		return l.read(t, lookup, l.Engine.Read(engine.ForUpsert))
	case l.exclusiveAs == lock.Shared || l.exclusiveAs == lock.IntentShared:
		return l.read(t, lookup, l.Engine.Read(engine.ForShare))
	default:
		return l.read(t, lookup, l.Engine.Read(engine.ForUpdate))
	}
}

var errStaleSubquery = errors.New("the write's subquery cannot be checked in this transaction, and the pool has no spare connection; look the keys up first")

func (l *rowLocks) read(t *txn.Transaction, lookup model.Lookup, how engine.Read) (err error) {
	if l.stored, err = lookup.Run(l.Ctx, t.Conn(l.Attempt), how); err != nil {
		t.NoteError(err)
	}
	return l.explain(err)
}

func (l *rowLocks) names() []lock.Lock { return l.namesOf(l.stored) }

func (l *rowLocks) namesOf(rows []model.Row) []lock.Lock {
	names := l.plan.Locks(rows)
	for i := range names {
		if names[i].Principal = l.Principal; names[i].Mode == lock.Exclusive {
			names[i].Mode = l.exclusiveAs
		}
	}
	return names
}

func (l *rowLocks) missing() []lock.Lock { return lock.Missing(l.names(), l.held) }

func (l *rowLocks) addMissing(t *txn.Transaction) error {
	missing := l.missing()
	if len(missing) == 0 {
		return nil
	}
	var err error
	if l.Request, err = l.With(missing); err != nil {
		return err
	}
	if err := t.Acquire(l.Attempt); err != nil {
		return err
	}
	l.held = lock.Normalize(slices.Concat(l.held, missing))
	return nil
}

// explain gives a failed look-up the plugin's error, where one applies.
func (l *rowLocks) explain(err error) error {
	switch {
	case err == nil || errors.Is(err, lock.ErrTooManyLocks):
		return err
	case l.Ctx.Err() != nil:
		return lock.Canceled(l.Ctx)
	case l.Engine.Classify(err) == engine.Stale:
		return lock.Wrap(lock.ErrStaleSnapshot, err)
	default:
		return err
	}
}
