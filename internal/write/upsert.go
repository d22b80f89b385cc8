package write

import (
	"context"
	"errors"
	"fmt"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
)

// unconditional sends a create, or a write whose names have no fields. An upsert fails on any stored
// row whose names are not held. Such a row is new, or was met on another unique key.
type unconditional struct {
	*statement
	next gormx.Callback
	keys model.NewKeys
	// onConflict is the clause as it was given, as GORM adds the columns of UpdateAll each time.
	onConflict clause.Clause
	metRow     bool
}

func (u *unconditional) try(db *gorm.DB) (unharmed bool) {
	u.onConflict = u.stmt.Clauses["ON CONFLICT"]
	plan, err := u.model.Plan(u.stmt, u.kind, u.locker.catalog(db))
	if err == nil {
		if u.metRow {
			plan.LookUpByEveryKey()
		}
		err = u.confirm(db, plan)
	}
	switch {
	case u.metRow && !u.canBeginAgain && errors.Is(err, lock.ErrTimeout) && !u.rows.Engine.Upserts().FenceAborts():
		// The failed try still has the row's lock, which the holder of the name may be waiting for.
		u.fail(db, fmt.Errorf("%w; the upsert met a new row of %s, so lock its unique key first, with Acquire or WithAppLock", err, u.stmt.Schema.Name))
	case err != nil:
		u.fail(db, err)
	case plan.Upsert():
		defer plan.Fence(u.rows.Engine, u.rows.stored.Rows)()
		// Two upserts of one new value are common enough to pay for a savepoint.
		return u.sendFenced(db, u.next, u.fenceNeedsSavepoint() && !plan.OnPrimaryKeyOnly())
	default:
		u.next(db)
	}
	return false
}

func (u *unconditional) reset(db *gorm.DB, cause error) error {
	if u.onConflict.Expression != nil {
		u.stmt.Clauses["ON CONFLICT"] = u.onConflict
	}
	u.keys.Reset()
	if !engine.IsFenceError(cause) {
		return nil
	}
	u.metRow = true
	return u.locker.catalog(db)(func(ctx context.Context, e engine.RowReader, c engine.Conn) error {
		return u.model.LearnUniqueKeys(ctx, e, c, u.stmt)
	})
}

func (u *unconditional) giveUp(db *gorm.DB, _ bool) {
	db.Error = u.refuse(db, fmt.Errorf("%w or %w: the upsert met a row of %s that it had not found, as the row has just changed "+
		"or the unique key is not made of the model's fields; try again, or look the row up and Save it: %w",
		lock.ErrUnsupported, lock.ErrStaleSnapshot, u.stmt.Schema.Name, db.Error))
}
