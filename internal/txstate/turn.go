package txstate

import (
	"cmp"
	"errors"
	"fmt"

	"gorm.io/gorm"
)

// ErrEndedByServer is why a transaction that the server no longer has cannot go on.
var ErrEndedByServer = errors.New("the server has ended the transaction, by a rollback or by the implicit commit of DDL")

// errRowUnseen stands for a failure that may have happened, as a sql.Row keeps the error of its Scan to itself.
var errRowUnseen = errors.New("a statement run with Row or Rows failed")

// InTurn calls send while no other statement runs, and notes its failure before the next can start.
// Goroutines may share a transaction, and a second statement would break a connection that has rows
// open. On a nil record it only calls send.
func (r *Record) InTurn(send func() error) error {
	if r == nil {
		return send()
	}
	r.turn.Lock()
	defer r.turn.Unlock()
	if err := r.awaitRows(); err != nil {
		return err
	}
	r.noteUse()
	r.noteReaders()
	err := send()
	if err != nil {
		r.NoteError(err)
	}
	return err
}

// send is InTurn, but first asks whether the transaction has survived its last failure.
func (r *Record) send(statement func() error) error {
	return r.InTurn(func() error {
		if err := r.probe(); err != nil {
			return err
		}
		return statement()
	})
}

// Send runs a statement that goes straight to pool, as the plugin's callbacks would: not after a
// known rollback, and with its failure noted.
func Send(pool gorm.ConnPool, query string, statement func() error) error {
	r := Of(pool)
	if r == nil {
		return statement()
	} else if err := r.Verify(); err != nil {
		return err
	} else if isWrapper(pool) {
		return statement()
	}
	if !writeSQL.MatchString(query) {
		r.NoteRead()
	}
	return r.send(statement)
}

// NoteError has the next statement, or Verify, ask whether the transaction has survived a failure.
func (r *Record) NoteError(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.holder != nil {
		if r.rules.RollsBackUnseen && !errors.Is(err, ErrEndedByServer) {
			r.failure = err
		}
	} else if r.mayRollBack != nil && (r.mayRollBack(err) || errors.Is(err, errRowUnseen)) {
		r.failure = err
	}
}

// noteRows is NoteError for a statement whose error may come with its rows.
func (r *Record) noteRows(failure func() error) {
	r.mu.Lock()
	earlier := r.pending
	r.pending = failure
	r.mu.Unlock()
	if earlier == nil {
		return
	}
	if err := earlier(); err != nil { // unlocked, as rows may wait for a driver's call that waits for mu
		r.NoteError(err)
	}
}

// takeFailure returns the last failure, once.
func (r *Record) takeFailure() error {
	r.noteRows(nil)
	r.mu.Lock()
	defer r.mu.Unlock()
	failure := r.failure
	r.failure = nil
	return failure
}

// probe rolls the transaction back if the server has done so at the last failure. Until it has a
// holder its statements go on as in plain GORM. The caller has the turn.
func (r *Record) probe() error {
	holder := r.Holder()
	if holder == nil {
		return nil
	}
	failure := r.takeFailure()
	if failure == nil {
		return nil
	}
	if err := r.awaitRows(); err != nil {
		r.NoteError(failure)
		return err
	}
	err := holder.CheckOpen(r.tx, failure)
	if err != nil {
		r.Abort(err)
	}
	return err
}

// Verify returns why the transaction cannot go on, if it cannot.
func (r *Record) Verify() error {
	r.turn.Lock()
	defer r.turn.Unlock()
	err := r.probe()
	r.mu.Lock()
	defer r.mu.Unlock()
	return cmp.Or(r.cause, err)
}

// RequireOpen is Verify, and then has check ask the server, as the failure that ended the transaction
// may have passed no callback. If it has ended, every later statement and the commit fail.
func (r *Record) RequireOpen(check func(failure error) error) error {
	if err := r.Verify(); err != nil {
		return err
	}
	err := r.send(func() error { return check(r.takeFailure()) })
	if errors.Is(err, ErrEndedByServer) {
		r.Abort(err)
	}
	return err
}

// MarkRollbackOnly keeps the plugin from committing the transaction, or locking in it again.
func (r *Record) MarkRollbackOnly(cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cause == nil {
		r.cause = fmt.Errorf("applock: the transaction cannot commit: %w", cause)
	}
}

// IsRollbackOnly reports whether it was so marked.
func (r *Record) IsRollbackOnly() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.cause != nil
}

// MarkInDoubt has the connection closed at the end, rather than pooled.
func (r *Record) MarkInDoubt() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.inDoubt = true
}
