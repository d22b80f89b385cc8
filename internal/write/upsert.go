package write

import (
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
)

// sendUpsert runs an upsert that fails on any stored row whose names are not held. Such a row is
// new, or was met on another unique key, so it looks again and repeats the upsert.
func (s *statement) sendUpsert(db *gorm.DB, next gormx.Callback, fencer engine.UpsertFencer, keys model.NewKeys) {
	onConflict := s.stmt.Clauses["ON CONFLICT"] // GORM adds the columns of UpdateAll each time
	for tries := 0; ; tries++ {
		plan := s.rows.plan
		send := func() error {
			defer plan.Fence(s.rows.Engine, s.rows.stored.Rows)()
			next(db)
			return db.Error
		}
		repeatable := s.canBeginAgain() || !fencer.FenceAborts()
		if repeatable || plan.OnPrimaryKeyOnly() || s.t == nil {
			_ = send()
		} else { // two upserts of one new value are common
			repeatable = true
			writes := s.t.Writes.Load()
			if err := s.t.Savepoint(s.rows.Attempt, send); db.Error == nil {
				_ = db.AddError(err)
			} else if s.t.Writes.Load() != writes { // the rollback may have undone another goroutine's write
				repeatable = false
				s.t.Abort(db.Error)
			}
		}
		if !engine.IsFenceError(db.Error) {
			return
		}
		if !repeatable || tries == minRestarts {
			db.Error = s.refuse(db, fmt.Errorf("%w or %w: the upsert met a row of %s that it had not found, as the row has just changed "+
				"or the unique key is not made of the model's fields; try again, or look the row up and Save it: %w",
				lock.ErrUnsupported, lock.ErrStaleSnapshot, s.stmt.Schema.Name, db.Error))
			return
		}
		db.Error, db.RowsAffected, s.stmt.Vars = nil, 0, nil
		s.stmt.SQL.Reset()
		s.stmt.Clauses["ON CONFLICT"] = onConflict
		keys.Reset()
		if err := s.lookAgain(db, fencer); err != nil {
			s.fail(db, err)
			return
		}
	}
}

// lookAgain takes the names of the rows that an upsert meets on any unique key of the table.
func (s *statement) lookAgain(db *gorm.DB, fencer engine.UpsertFencer) error {
	if s.canBeginAgain() { // which frees the row's lock, so that its names come first
		s.rollBackUnused()
	}
	a, err := s.locker.attemptFor(db, nil)
	if err != nil {
		return err
	}
	c := a.On(a.Source)
	if s.t != nil {
		c = s.t.Conn(a)
	}
	if err := s.model.LearnUniqueKeys(a.Ctx, fencer, c, s.stmt); err != nil {
		return err
	}
	plan, err := s.model.Plan(s.stmt, s.kind)
	if err != nil {
		return err
	}
	plan.LookUpByEveryKey()
	if s.t == nil {
		return s.enter(db, plan, false)
	}
	l := s.rows
	l.resume(s.spent)
	l.plan, l.alwaysPin = plan, true
	_, err = l.cover(true)
	if errors.Is(err, lock.ErrTimeout) && !fencer.FenceAborts() {
		// The failed try still has the row's lock, which the holder of the name may be waiting for.
		return fmt.Errorf("%w; the upsert met a new row of %s, so lock its unique key first, with Acquire or WithAppLock", err, s.stmt.Schema.Name)
	}
	return err
}
