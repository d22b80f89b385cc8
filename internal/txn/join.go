package txn

import (
	"database/sql"
	"errors"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// Join returns the record of the caller's transaction, and makes one if it has none.
func Join(a *acquire.Attempt) (*Transaction, error) {
	tx := a.Joined
	if guard := gormx.GuardOf(tx); guard != nil {
		if err := guard.Verify(); err != nil {
			return nil, err
		} else if t, ok := guard.(*Transaction); ok {
			return t, gormx.CheckTx(tx)
		}
	}
	watched, isWatched := tx.(*watchedTx)
	seen := connector.TxOf(a.DB, tx)
	releasesLate := engine.Is[engine.LateReleaser](a.Engine)
	if err := gormx.CheckTx(tx); err != nil {
		return nil, err
	} else if releasesLate && !isWatched && seen == nil {
		return nil, errUnseenEnd(tx)
	}

	t := &Transaction{Holder: acquire.NewHolder(a, func() bool { return gormx.CheckTx(tx) == nil }), ctx: a.Ctx, tx: tx, config: a.Config}
	if isWatched {
		t.conn = watched.conn
	}
	t.acquiring.Lock() // or another goroutine that finds t could lock before its end is watched
	first := gormx.Attach(tx, t) == t
	tooLate := first && seen != nil && !seen.OnEnd(t.endThroughConnector)
	t.acquiring.Unlock()
	switch {
	case !first:
		t.End()
		return Join(a)
	case tooLate, isWatched && watched.ending.Load():
		t.End()
		gormx.Detach(tx)
		return nil, lock.Wrap(lock.ErrNoTransaction, sql.ErrTxDone)
	case isWatched:
	case releasesLate:
		t.NoteError(seen.Failures.Next(nil))
	default:
		if t.NoteError(errEarlierUnseen); seen == nil {
			t.pollForEnd(time.Now())
		}
	}
	return t, t.Verify()
}

var errEarlierUnseen = errors.New("an earlier statement failed")

// pollForEnd forgets a caller's transaction once it has ended. The server frees its
// locks; nothing but the plugin's own records waits for this.
func (t *Transaction) pollForEnd(since time.Time) {
	time.AfterFunc(min(max(time.Since(since)/16, time.Millisecond), time.Second), func() {
		if gormx.CheckTx(t.tx) == nil {
			t.pollForEnd(since)
		} else {
			t.finish(nil)
		}
	})
}
