package txn

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

var errNoAnswer = fmt.Errorf("the server did not answer within %s", acquire.CleanupTimeout)

// Commit ends a transaction that the plugin began. Once the context has ended it rolls back instead.
func (t *Transaction) Commit() error {
	err := cmp.Or(t.Verify(), lock.Canceled(t.ctx))
	if err != nil {
		t.Rollback()
		return err
	}
	err = t.await(t.ctx.Done(), t.tx.Commit)
	t.ended(err == nil, err)
	switch {
	case errors.Is(err, sql.ErrTxDone):
		return fmt.Errorf("%w: fn ended the transaction itself: %w", lock.ErrInvalid, err)
	case err == nil || t.Pool.Engine.CommitRefused(err):
		return err
	default:
		return lock.Wrap(lock.ErrCommitUnknown, err)
	}
}

// Rollback ends a transaction that the plugin began, unless it has ended. It reports
// whether nothing can have been committed, which is not so if fn ended it itself.
func (t *Transaction) Rollback() (undone bool) {
	err := t.sendRollback()
	t.mu.Lock()
	undone = t.rollbackCause != nil || !errors.Is(err, sql.ErrTxDone)
	t.mu.Unlock()
	t.ended(false, err)
	return undone
}

// Abort rolls t back at once, whoever began it, so that every later statement fails.
func (t *Transaction) Abort(cause error) {
	t.markRollbackOnly(cause)
	if err := t.sendRollback(); err != nil && !errors.Is(err, sql.ErrTxDone) {
		t.markInDoubt()
	}
}

// markRollbackOnly keeps the plugin from committing t, or locking in it again.
func (t *Transaction) markRollbackOnly(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.rollbackCause == nil {
		t.rollbackCause = fmt.Errorf("applock: the transaction cannot commit: %w", cause)
	}
}

// markInDoubt has the connection closed at the end, rather than pooled.
func (t *Transaction) markInDoubt() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.inDoubt = true
}

func (t *Transaction) sendRollback() error {
	if t.tx == nil {
		return nil
	}
	now := make(chan struct{})
	close(now)
	return t.await(now, t.tx.Rollback)
}

// await runs COMMIT or ROLLBACK, for at most CleanupTimeout from when start is closed. They take
// no context, and not every driver heeds the transaction's.
func (t *Transaction) await(start <-chan struct{}, send func() error) error {
	if start == nil || engine.Is[engine.Embedded](t.Pool.Engine) {
		return send()
	}
	answer := make(chan error, 1)
	go func() { answer <- send() }()
	var limit <-chan time.Time
	for {
		select {
		case err := <-answer:
			return err
		case <-start:
			start, limit = nil, time.After(acquire.CleanupTimeout)
		case <-limit:
			return errNoAnswer
		}
	}
}

// verifyBeforeCallersCommit fails if the server has already rolled t back. It would answer the
// COMMIT with success, and the functions that wait for it would run.
func (t *Transaction) verifyBeforeCallersCommit() error {
	if !t.HasAfterCommit() {
		return nil
	}
	if err := t.Verify(); errors.Is(err, gormx.ErrEndedByServer) {
		return err
	}
	return nil
}

// ended is called by whatever sees the result of COMMIT or ROLLBACK, whose error is endErr.
// committed is false unless the commit is certain.
func (t *Transaction) ended(committed bool, endErr error) {
	if fns := t.afterCommit.take(); committed {
		defer runInOrder(fns)
	}
	t.finish(endErr)
}

// finish releases what t held. It is all that can be done for an end whose result is not seen.
func (t *Transaction) finish(endErr error) {
	defer t.End()
	t.releaseConn(endErr, false)
}

// releaseConn returns the connection to its pool, or closes it if its state is in doubt.
func (t *Transaction) releaseConn(endErr error, inDoubt bool) {
	if t.tx != nil {
		gormx.Detach(t.tx)
	}
	if t.interrupt != nil {
		defer t.interrupt()
	}
	t.mu.Lock()
	conn, inDoubt := t.conn, inDoubt || t.inDoubt
	t.conn = nil
	t.mu.Unlock()
	if conn == nil {
		return
	}
	if errors.Is(endErr, errNoAnswer) {
		go acquire.Discard(conn) // the driver still has it
		return
	}
	fit := false
	defer func() {
		if !fit {
			acquire.Discard(conn)
		} else if !t.borrowed {
			_ = conn.Close()
		}
	}()
	// The plugin's own Abort has already rolled back; anyone else's leaves no proof.
	failed := endErr != nil && (t.interrupt == nil || !errors.Is(endErr, sql.ErrTxDone))
	fit = t.resetConn(engine.Conn{Pool: conn, Config: t.config}, failed, inDoubt)
}

// resetConn removes what outlives the transaction, and reports whether c is fit for the pool.
func (t *Transaction) resetConn(c engine.Conn, failed, inDoubt bool) bool {
	if embedded, ok := t.Pool.Engine.(engine.Embedded); ok {
		if failed {
			embedded.Recover(c)
		}
		return true
	}
	if failed || inDoubt {
		return false
	}
	if releaser, ok := t.Pool.Engine.(engine.LateReleaser); ok {
		ctx, cancel := acquire.CleanupContext(t.ctx)
		defer cancel()
		return releaser.ReleaseAll(ctx, c, t.Keys()) == nil
	}
	if resetter, ok := t.Pool.Engine.(engine.IsolationResetter); ok && t.setIsolation {
		ctx, cancel := acquire.CleanupContext(t.ctx)
		defer cancel()
		return resetter.ResetIsolation(ctx, c) == nil
	}
	return true
}
