package write

import (
	"context"
	"errors"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
)

// pinsWhenOpen reports whether only a locking read is current in a transaction that may have read before.
func (l *rowLocks) pinsWhenOpen() bool {
	return l.Traits.VerifyLocksRows || l.Traits.FirstReadFixesSnapshot
}

// check reads the rows under the locks. A row cannot move while one of its names is held
// exclusively, so only others need row locks. Those come last where they can: a row lock
// taken before its name can deadlock with the name's holder.
func (l *rowLocks) check(pin bool) (err error) {
	if l.checked, err = l.plan.Lookup(l.Engine); err != nil {
		return err
	}
	if !l.Traits.OneLock {
		// A subquery can change before the write, and change back before a later read could show it.
		l.checked = l.checked.PickingBySubquery()
	}
	l.writes = l.t.Writes.Load()
	pin = pin || l.checked.Picks() || (l.checked.ReadsOtherRows() && l.plan.Kind() != model.Read) ||
		l.Traits.VerifyLocksRows || (l.Traits.FirstReadFixesSnapshot && !l.plainReadWillDo())
	if !pin && (l.alwaysPin || l.guarded()) { // by the guess
		if err := l.read(engine.Verify); err != nil || len(l.missing()) > 0 || l.guarded() {
			return err
		}
	}
	purpose := engine.ForUpdate
	if l.plan.Upsert() && !l.alwaysPin {
		purpose = engine.ForUpsert
	} else if l.exclusiveAs == lock.Shared || l.exclusiveAs == lock.IntentShared {
		purpose = engine.ForShare
	}
	err = l.read(purpose)
	if l.checked.Picks() && (errors.Is(err, model.ErrTooManyKeys) || (err == nil && !l.keysFindTheRows())) {
		l.checked = l.checked.WithoutPicking()
		return l.read(purpose)
	}
	return err
}

// guarded reports whether the names keep every other writer off the rows.
func (l *rowLocks) guarded() bool {
	return !l.alwaysPin && l.exclusiveAs == lock.Exclusive && l.plan.Guards(l.stored.Rows)
}

// plainReadWillDo is for an engine whose first read fixes the snapshot. There a locking read of a
// condition can lock other gaps than the write, so it is the last resort.
func (l *rowLocks) plainReadWillDo() bool {
	switch {
	case l.Joined != nil || !l.untouched || l.plan.Upsert():
		return false // the read may be old, which only an upsert's fence makes good
	case !l.plan.ByCondition():
		return true
	case l.plan.Keyed():
		return false // a locking read costs less, and locks what the write will
	case l.Traits.LocksAreRows:
		return l.repeatable // the snapshot stays, so the server may refuse the write
	default:
		// The count of an update leaves out the rows that stay the same, so it can raise a false alarm.
		return l.repeatable || (l.early && l.plan.Kind() == model.Delete)
	}
}

// keysFindTheRows reports whether the keys that were read find those rows and no others. They may not
// survive the trip back to the server, or be only a part of the table's key.
func (l *rowLocks) keysFindTheRows() bool {
	if len(l.stored.Rows) == 0 {
		return true
	}
	lookup, err := l.plan.ByKeys(l.stored.Rows).Lookup(l.Engine)
	if err != nil {
		return false
	}
	found, err := lookup.Run(l.Ctx, l.t.Conn(l.Attempt), engine.ForUpdate, l.limit())
	return err == nil && found.Count == l.stored.Count
}

// read runs the look-up of the last check.
func (l *rowLocks) read(purpose engine.Purpose) error {
	l.pinned = purpose != engine.Verify
	run := func(ctx context.Context, c engine.Conn) (err error) {
		l.stored, err = l.checked.Run(ctx, c, purpose, l.limit())
		return err
	}
	locking := purpose == engine.ForUpdate || purpose == engine.ForShare
	if !locking && l.untouched && l.statement && l.Traits.FirstReadFixesSnapshot && !l.Traits.LocksAreRows {
		// Plain GORM would have no snapshot yet. With one, a server may refuse to write rows that are newer.
		return l.explain(l.readAndUndo(run))
	}
	l.untouched = false
	if !locking {
		l.t.NoteRead()
	}
	return l.explain(run(l.Ctx, l.t.Conn(l.Attempt)))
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
		l.lookupErr = err
		return err
	}
}
