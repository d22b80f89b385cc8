package applock

import (
	"database/sql"
	"fmt"
	"strconv"
	"time"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// join returns the record of the caller's transaction, and makes one if it has none.
func (r *request) join() (*transaction, error) {
	if t := r.plugin.transactionOn(r.joined); t != nil {
		if err := t.verify(); err != nil {
			return nil, err
		}
		return t, gormx.CheckTx(t.tx)
	}
	watched, isWatched := r.joined.(*watchedTx)
	if err := gormx.CheckTx(r.joined); err != nil {
		return nil, err
	} else if r.traits.OutlivesTransaction && !isWatched {
		return nil, errUnseenEnd(r.joined)
	}

	t := &transaction{holder: holder{pool: r.pool}, plugin: r.plugin, ctx: r.ctx, tx: r.joined, server: r.on(r.joined)}
	if isWatched {
		t.conn = watched.conn
	}
	if first, raced := r.plugin.holders.LoadOrStore(t.tx, t); raced {
		return first.(*transaction), nil
	}
	if !isWatched {
		t.pollForEnd(time.Now())
		return t, nil
	}
	if watched.locked.Store(t); watched.ending.Load() {
		r.plugin.holders.Delete(t.tx)
		return nil, lock.Wrap(ErrNoTransaction, sql.ErrTxDone)
	}
	return t, nil
}

// pollForEnd forgets a caller's transaction once it has ended. The server frees its
// locks; nothing but the plugin's own records waits for this.
func (t *transaction) pollForEnd(since time.Time) {
	time.AfterFunc(min(max(time.Since(since)/16, time.Millisecond), time.Second), func() {
		if gormx.CheckTx(t.tx) == nil {
			t.pollForEnd(since)
		} else {
			t.finish(nil)
		}
	})
}

// nested runs fn as a nested gorm.DB.Transaction would, but checks the savepoint's
// errors and rolls back to it even when the context has ended.
func (t *transaction) nested(r *request, fn func() error) (err error) {
	if r.tracer.DisableNestedTransaction {
		return fn()
	}
	t.mu.Lock()
	t.savepoints++
	name := "applock_" + strconv.Itoa(t.savepoints)
	t.mu.Unlock()
	run := func(statement string) error {
		ctx, cancel := cleanupContext(r.ctx)
		defer cancel()
		_, err := r.on(t.tx).Exec(ctx, statement+name)
		return err
	}
	if err := run(r.traits.Savepoint); err != nil {
		return fmt.Errorf("applock: savepoint: %w", err)
	}
	err = errPanicked
	defer func() {
		if err == nil {
			return
		}
		if undoErr := run(r.traits.RollbackTo); undoErr != nil {
			// fn's writes must not reach the outer commit.
			t.abort(fmt.Errorf("%w, and the rollback to its savepoint failed: %w", err, undoErr), false)
		}
	}()
	return fn()
}
