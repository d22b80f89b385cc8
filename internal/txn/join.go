package txn

import (
	"cmp"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/dialect"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/txstate"
)

var errEarlierUnseen = errors.New("an earlier statement failed")

// Join returns the caller's transaction, which is the plugin's to lock in from then on.
func Join(a *acquire.Attempt) (*Transaction, error) {
	ref := txstate.Use(a.Config, a.Joined)
	defer ref.Done()
	if t, joined := ref.Holder().(*Transaction); joined {
		return t, cmp.Or(t.Verify(), gormx.CheckTx(a.Joined))
	} else if err := gormx.CheckTx(a.Joined); err != nil {
		return nil, err
	} else if a.Traits.LocksOutlive && !ref.Watched() {
		return nil, errUnseenEnd(a.Joined)
	}

	t := &Transaction{Holder: acquire.NewHolder(a, func() bool { return gormx.CheckTx(a.Joined) == nil }), Record: ref.Record, first: a}
	holder, err := ref.Hold(t, a.Traits.Rules)
	if err != nil {
		t.End()
		return nil, err
	} else if holder != t { // another goroutine was first
		t.End()
		return Join(a)
	}
	if !a.Traits.LocksOutlive { // where they do, each failure has been seen
		t.NoteError(errEarlierUnseen)
	}
	if !t.Watched() {
		t.Poll(time.Now())
	}
	return t, t.Verify()
}

// RequireOpen asks the server whether db's transaction is still open, with or without the plugin. If
// not, it makes every later statement and the commit fail.
func RequireOpen(db *gorm.DB) error {
	e, err := dialect.New(db)
	if err != nil {
		return err
	}
	ref := txstate.Use(db.Config, db.Statement.ConnPool)
	if ref.Record == nil {
		return nil
	}
	defer ref.Done()
	return ref.RequireOpen(func(failure error) error {
		return e.CheckOpen(db.Statement.Context, engine.Conn{Pool: ref.Raw(), Config: db.Config}, failure)
	})
}
