package txn

import (
	"fmt"
	"strconv"

	"github.com/gorm-applock/applock/internal/acquire"
)

// nested runs fn as a nested gorm.DB.Transaction would, but checks the savepoint's
// errors and rolls back to it even when the context has ended.
func (t *Transaction) nested(a *acquire.Attempt, fn func() error) (err error) {
	if a.Config.DisableNestedTransaction {
		return fn()
	}
	t.mu.Lock()
	t.savepoints++
	name := "applock_" + strconv.Itoa(t.savepoints)
	t.mu.Unlock()
	run := func(statement string) error {
		ctx, cancel := acquire.CleanupContext(a.Ctx)
		defer cancel()
		_, err := a.On(t.tx).Exec(ctx, statement+name)
		return err
	}
	statements := a.Engine.Savepoints()
	if err := run(statements.Set); err != nil {
		return fmt.Errorf("applock: savepoint: %w", err)
	}
	err = acquire.ErrPanicked
	defer func() {
		if err == nil {
			return
		}
		if undoErr := run(statements.RollbackTo); undoErr != nil {
			// fn's writes must not reach the outer commit.
			t.Abort(fmt.Errorf("%w, and the rollback to its savepoint failed: %w", err, undoErr))
		}
	}()
	return fn()
}
