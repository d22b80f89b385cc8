package applock

import (
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

var errNoAnswer = fmt.Errorf("the server did not answer within %s", cleanupTimeout)

// commit ends a transaction that the plugin began. Once the context has ended it rolls
// back instead.
func (t *transaction) commit() error {
	err := t.verify()
	if err == nil && t.ctx.Err() != nil {
		err = lock.Canceled(t.ctx)
	}
	if err != nil {
		t.rollback()
		return err
	}
	if t.ctx.Done() == nil {
		err = t.tx.Commit()
	} else {
		err = t.awaitAfter(t.ctx.Done(), t.tx.Commit)
	}
	t.finish(err)
	switch {
	case errors.Is(err, sql.ErrTxDone):
		return fmt.Errorf("%w: fn ended the transaction itself: %w", ErrInvalid, err)
	case err == nil || t.pool.engine.CommitRefused(err):
		return err
	default:
		return lock.Wrap(ErrCommitUnknown, err)
	}
}

// rollback ends a transaction that the plugin began, unless it has ended. It reports
// whether nothing can have been committed, which is not so if fn ended it itself.
func (t *transaction) rollback() (undone bool) {
	var err error
	if t.tx != nil {
		err = t.await(t.tx.Rollback)
	}
	t.mu.Lock()
	undone = t.doom != nil || !errors.Is(err, sql.ErrTxDone)
	t.mu.Unlock()
	t.finish(err)
	return undone
}

// abandon gives back the connection of a try that was not granted, and keeps its slots.
func (t *transaction) abandon(inDoubt bool) {
	var err error
	if t.tx != nil {
		err = t.await(t.tx.Rollback)
	}
	t.giveBack(err, inDoubt)
	t.tx = nil
}

// finish does all that follows COMMIT or ROLLBACK, whose error is endErr.
func (t *transaction) finish(endErr error) {
	defer t.letGo()
	t.giveBack(endErr, false)
}

// giveBack returns the connection to its pool, or closes it if its state is in doubt.
func (t *transaction) giveBack(endErr error, inDoubt bool) {
	if t.tx != nil {
		t.plugin.holders.CompareAndDelete(t.tx, t)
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
		go discard(conn) // the driver still has it
		return
	}

	// The plugin's own abort has already rolled back; anyone else's leaves no proof.
	failed := endErr != nil && (t.interrupt == nil || !errors.Is(endErr, sql.ErrTxDone))
	fit := false
	defer func() {
		if !fit {
			discard(conn)
		} else if !t.borrowed {
			_ = conn.Close()
		}
	}()
	if (failed || inDoubt) && !t.pool.traits.Embedded {
		return
	}
	ending := engine.Ending{SetIsolation: t.setIsolation, Failed: failed}
	if t.pool.traits.OutlivesTransaction {
		ending.Locks = t.keys()
	}
	if fit = len(ending.Locks) == 0 && !ending.SetIsolation && !failed; fit {
		return
	}
	ctx, cancel := cleanupContext(t.ctx)
	defer cancel()
	fit = t.pool.engine.Finish(ctx, engine.Conn{Pool: conn, DB: t.server.DB}, ending) == nil
}

// await runs COMMIT or ROLLBACK for at most cleanupTimeout. They take no context, and
// not every driver heeds the transaction's.
func (t *transaction) await(send func() error) error {
	now := make(chan struct{})
	close(now)
	return t.awaitAfter(now, send)
}

// awaitAfter is await with a clock that starts only when start is closed.
func (t *transaction) awaitAfter(start <-chan struct{}, send func() error) error {
	if t.pool.traits.Embedded {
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
			start, limit = nil, time.After(cleanupTimeout)
		case <-limit:
			return errNoAnswer
		}
	}
}
