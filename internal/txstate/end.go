package txstate

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

var errNoAnswer = fmt.Errorf("the server did not answer within %s", lock.CleanupTimeout)

// closed is a context's Done channel after its end.
var closed = func() <-chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// Abort rolls the transaction back at once, whoever began it, so that every later statement fails.
func (r *Record) Abort(cause error) {
	r.MarkRollbackOnly(cause)
	if err := r.SendRollback(); err != nil && !errors.Is(err, sql.ErrTxDone) {
		r.MarkInDoubt()
	}
}

// SendRollback waits for the answer for at most CleanupTimeout.
func (r *Record) SendRollback() error {
	switch {
	case r.tx == nil:
		return nil
	case r.watcher != nil:
		return r.await(closed, r.watcher.Rollback)
	default:
		return r.await(closed, r.tx.Rollback)
	}
}

// SendCommit waits for the answer for at most CleanupTimeout after ctx has ended.
func (r *Record) SendCommit(ctx context.Context) error { return r.await(ctx.Done(), r.tx.Commit) }

// await runs COMMIT or ROLLBACK, for at most CleanupTimeout from when start is closed. They take
// no context, and not every driver heeds the transaction's.
func (r *Record) await(start <-chan struct{}, send func() error) error {
	if start == nil || r.currentRules().Embedded {
		return send()
	}
	answer := make(chan error, 1)
	go func() {
		err := errNoAnswer
		defer func() { answer <- err }()
		defer r.logPanic()
		err = send()
	}()
	var limit <-chan time.Time
	for {
		select {
		case err := <-answer:
			return err
		case <-start:
			start, limit = nil, time.After(lock.CleanupTimeout)
		case <-limit:
			return errNoAnswer
		}
	}
}

func (r *Record) currentRules() Rules {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.rules
}

// verifyBeforeCallersCommit fails if the server has already rolled back. It would answer the COMMIT
// with success, and the functions that wait for it would run.
func (r *Record) verifyBeforeCallersCommit() error {
	if !r.hasAfterCommit() {
		return nil
	}
	if err := r.Verify(); errors.Is(err, ErrEndedByServer) {
		return err
	}
	return nil
}

// Ended is called by whatever sees the result of COMMIT or ROLLBACK, whose error is endErr.
// committed is false unless the commit is certain. Later calls do nothing.
func (r *Record) Ended(committed bool, endErr error) {
	fns := r.takeAfterCommit()
	if committed {
		defer runInOrder(fns)
	}
	if holder := r.Holder(); holder != nil {
		defer holder.End()
	}
	r.Release(endErr)
}

// Release forgets the transaction, and returns its connection to the pool, or closes that if its
// state is in doubt. The holder may go on with another.
func (r *Record) Release(endErr error) {
	r.mu.Lock()
	conn, holder, inDoubt, kept := r.conn, r.holder, r.inDoubt, r.kept
	// The plugin's own Abort has already rolled back; anyone else's leaves no proof.
	failed := endErr != nil && (r.begunBy != Plugin || !errors.Is(endErr, sql.ErrTxDone))
	r.conn, r.kept, r.ended = nil, nil, true
	r.mu.Unlock()
	for _, tx := range kept {
		unlist(tx)
	}
	if conn == nil {
		return
	} else if errors.Is(endErr, errNoAnswer) {
		go gormx.Discard(conn) // the driver still has it
		return
	}
	fit := false
	defer func() {
		if !fit {
			gormx.Discard(conn)
		} else if !r.borrowed {
			_ = conn.Close()
		}
	}()
	fit = holder == nil || holder.Reset(conn, failed, inDoubt)
}

// Poll notices the end of a transaction that is not watched. The server frees its locks; nothing but
// the plugin's own records waits for this.
func (r *Record) Poll(since time.Time) {
	time.AfterFunc(min(max(time.Since(since)/16, time.Millisecond), time.Second), func() {
		defer r.logPanic()
		if gormx.CheckTx(r.tx) == nil {
			r.Poll(since)
		} else {
			r.Ended(false, nil)
		}
	})
}

// logPanic stops the panic of an observer, logger or AfterCommit function where no caller would get
// it, or where database/sql would lose the connection to it.
func (r *Record) logPanic() {
	if p := recover(); p != nil {
		r.Holder().LogPanic(p)
	}
}

// sweepAt is the number of records at which forgetAbandoned looks at them.
var sweepAt atomic.Int64

// forgetAbandoned drops the records of transactions that ended unseen with no lock, as when a write panicked.
func forgetAbandoned() {
	var all []listed
	open.RLock()
	if count := int64(len(open.records)); count >= sweepAt.Load() {
		all = slices.Collect(maps.Values(open.records))
		sweepAt.Store(2*count + 256)
	}
	open.RUnlock()
	for _, r := range all {
		r.mu.Lock()
		idle := r.holder == nil && r.conn == nil
		r.mu.Unlock()
		if idle && gormx.CheckTx(r.tx) != nil {
			r.Release(nil)
		}
	}
}
