package txn

import (
	"database/sql"
	"errors"
	"runtime/debug"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
)

var errEndPanicked = errors.New("applock: the logger panicked at the transaction's end")

// endThroughConnector ends a caller's transaction, from inside the driver's Commit or Rollback.
func (t *Transaction) endThroughConnector(end connector.End) error {
	var refused error
	if end.Commit && t.HasAfterCommit() {
		refused = t.probeAtEnd(end)
		end.Commit = refused == nil
	}
	err := end.Send()
	if engine.Is[engine.LateReleaser](t.Pool.Engine) {
		t.releaseAtEnd(end, err != nil)
	}
	if refused != nil {
		err = refused
	}
	if committed := end.Commit && err == nil; !committed || !t.endFollows.Load() {
		t.outsideDriver(func() { t.ended(committed, err) })
	}
	return err
}

// probeAtEnd is verifyBeforeCallersCommit for a *sql.Tx that takes no more statements.
func (t *Transaction) probeAtEnd(end connector.End) (err error) {
	if failure := t.takeLastErr(); failure != nil {
		err = errEndPanicked
		t.borrow(end, func(c engine.Conn) { err = endedBy(t.ctx, t.Pool.Engine.(engine.RollbackProber), c, failure) })
	}
	return err
}

func (t *Transaction) releaseAtEnd(end connector.End, failed bool) {
	fit := false
	// A request that is under way may have been granted names that t has not recorded.
	if t.acquiring.TryLock() {
		defer t.acquiring.Unlock()
		t.mu.Lock()
		inDoubt := t.inDoubt
		t.mu.Unlock()
		t.borrow(end, func(c engine.Conn) { fit = t.resetConn(c, failed, inDoubt) })
	}
	if !fit {
		end.Discard()
	}
}

func (t *Transaction) borrow(end connector.End, use func(engine.Conn)) {
	defer t.logPanic()
	end.Borrow(func(db *sql.DB) { use(engine.Conn{Pool: db, Config: t.config}) })
}

// outsideDriver runs the user's observers and AfterCommit functions, and waits for them unless they
// may be waiting for the connection, which database/sql frees only when the driver returns.
func (t *Transaction) outsideDriver(run func()) {
	waits, start := t.Pool.DB.Stats().WaitCount, time.Now()
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer t.logPanic()
		run()
	}()
	tick := time.NewTicker(time.Millisecond)
	defer tick.Stop()
	for t.Pool.DB.Stats().WaitCount == waits && time.Since(start) < acquire.CleanupTimeout {
		select {
		case <-done:
			return
		case <-tick.C:
		}
	}
}

// logPanic stops a panic that database/sql would lose the connection to. It must not become the
// error of a commit that stands.
func (t *Transaction) logPanic() {
	if p := recover(); p != nil {
		t.config.Logger.Error(t.ctx, "applock: panic at the end of a transaction: %v\n%s", p, debug.Stack())
	}
}
