package txn

import (
	"fmt"
	"strconv"
	"sync"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

// savepoints are those of the plugin that a transaction has open, outermost first. Each is named
// by its depth.
type savepoints struct {
	mu sync.Mutex
	// running is false for one that waits for a later one, of another goroutine, to be released first.
	running []bool
}

// Savepoint undoes what fn did if it fails. Unlike GORM, it checks the savepoint's errors, rolls
// back even when the context has ended, and releases the savepoint.
func (t *Transaction) Savepoint(a *acquire.Attempt, fn func() error) (err error) {
	depth, err := t.setSavepoint(a)
	if err != nil {
		return err
	}
	err = acquire.ErrPanicked
	defer func() {
		if err != nil {
			t.rollBackTo(a, depth, err)
		}
	}()
	if err := fn(); err != nil {
		return err
	}
	if err := t.releaseSavepoint(a, depth); err != nil { // as after an error that fn ignored, on PostgreSQL
		return fmt.Errorf("applock: release savepoint: %w", err)
	}
	return nil
}

// rollBackTo undoes what failed with cause. That must not reach the outer commit, so if the savepoint
// is no use it rolls back the whole transaction.
func (t *Transaction) rollBackTo(a *acquire.Attempt, depth int, cause error) {
	err := t.sendSavepoint(a, a.Engine.Savepoints().RollbackTo, depth)
	if err == nil {
		err = t.releaseSavepoint(a, depth)
	}
	if err != nil {
		t.Abort(fmt.Errorf("%w, and the rollback to its savepoint failed: %w", cause, err))
	}
}

func (t *Transaction) setSavepoint(a *acquire.Attempt) (depth int, err error) {
	s := &t.savepoints
	s.mu.Lock()
	defer s.mu.Unlock()
	depth = len(s.running)
	if err := t.sendSavepoint(a, a.Engine.Savepoints().Set, depth); err != nil {
		return 0, fmt.Errorf("applock: savepoint: %w", err)
	}
	s.running = append(s.running, true)
	return depth, nil
}

func (t *Transaction) releaseSavepoint(a *acquire.Attempt, depth int) error {
	s := &t.savepoints
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running[depth] = false
	keep := len(s.running)
	for keep > 0 && !s.running[keep-1] {
		keep--
	}
	if release := a.Engine.Savepoints().Release; release != "" && keep < len(s.running) {
		if err := t.sendSavepoint(a, release, keep); err != nil {
			s.running[depth] = true // for the rollback to it
			return err
		}
	}
	s.running = s.running[:keep]
	return nil
}

func (t *Transaction) sendSavepoint(a *acquire.Attempt, statement string, depth int) error {
	ctx, cancel := lock.CleanupContext(a.Ctx)
	defer cancel()
	statement += "applock_" + strconv.Itoa(depth+1)
	return t.InTurn(func() error { // so that no other statement comes before the note
		if _, err := a.On(t.Raw()).Exec(ctx, statement); err != nil {
			return err
		}
		return t.NoteSavepoint(statement)
	})
}
