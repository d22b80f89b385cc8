package txn

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Commit ends a transaction that the plugin began. Once the context has ended it rolls back instead.
func (t *Transaction) Commit() error {
	if err := cmp.Or(t.Verify(), lock.Canceled(t.first.Ctx)); err != nil {
		t.Rollback()
		return err
	}
	err := t.SendCommit(t.first.Ctx)
	t.Ended(err == nil, err)
	switch {
	case errors.Is(err, sql.ErrTxDone):
		return fmt.Errorf("%w: fn ended the transaction itself: %w", lock.ErrInvalid, err)
	case err == nil || t.Pool.Engine.CommitRefused(err):
		return t.Pool.Engine.Explain(err)
	default:
		return lock.Wrap(lock.ErrCommitUnknown, err)
	}
}

// Rollback ends a transaction that the plugin began, unless it has ended. It reports
// whether nothing can have been committed, which is not so if fn ended it itself.
func (t *Transaction) Rollback() (undone bool) {
	err := t.SendRollback()
	t.Ended(false, err)
	return t.IsRollbackOnly() || !errors.Is(err, sql.ErrTxDone)
}

// Reset implements txstate.Holder.
func (t *Transaction) Reset(pool gorm.ConnPool, failed, inDoubt bool) (fit bool) {
	// A request that is under way may have been granted names that t has not recorded.
	idle := t.acquiring.TryLock()
	if idle {
		defer t.acquiring.Unlock()
	}
	setIsolation := t.first.Joined == nil && t.first.Isolation != sql.LevelDefault
	return t.Pool.Engine.Reset(t.first.Ctx, t.first.On(pool), engine.Ended{Failed: failed, InDoubt: inDoubt || !idle, SetIsolation: setIsolation, Keys: t.unreleased})
}

// unreleased has all keys or none. If one was granted too late for the connector, releasing the others
// again fails, and the connection is closed.
func (t *Transaction) unreleased() []lock.Key {
	if keys := t.Keys(); int64(len(keys)) != t.released.Load() {
		return keys
	}
	return nil
}

// End implements txstate.Holder.
func (t *Transaction) End() {
	if t.interrupt != nil {
		t.interrupt()
	}
	t.Holder.End()
}

// RollbackAbandoned is Rollback on a goroutine that has no caller to pass a panic to.
func (t *Transaction) RollbackAbandoned() {
	defer func() {
		if p := recover(); p != nil {
			t.LogPanic(p)
		}
	}()
	t.Rollback()
}
