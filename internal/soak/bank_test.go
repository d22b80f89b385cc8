package soak_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
)

const (
	accountCount   = 24
	openingBalance = 1_000_000
)

var errAborted = errors.New("aborted on purpose")

type account struct{ ID, Balance, Version int64 }

func (account) AppLocks() []applock.Template { return []applock.Template{{Name: "account:{ID}"}} }

func lockName(id int64) string { return applock.Name("account", id) }

func accountLockNames() (names []string) {
	for id := range int64(accountCount) {
		names = append(names, lockName(id+1))
	}
	return names
}

// seen is what a transfer read.
type seen struct{ FromBalance, FromVersion, ToBalance, ToVersion int64 }

// entry is a line of the ledger. TransferID is not unique, so that a repeat shows.
type entry struct {
	ID, TransferID, FromID, ToID int64
	Seen                         seen `gorm:"embedded"`

	before func(tx *gorm.DB) error
	abort  bool
}

func (entry) AppLocks() []applock.Template {
	return []applock.Template{{Name: "account:{FromID}"}, {Name: "account:{ToID}"}}
}

func (e *entry) BeforeCreate(tx *gorm.DB) error {
	if e.before == nil {
		return nil
	}
	return e.before(tx)
}

func (e *entry) AfterCreate(*gorm.DB) error {
	if e.abort {
		return errAborted
	}
	return nil
}

// teller carries out one transfer. It reads plainly and writes absolute values, so only
// the locks stand between it and a lost update.
type teller struct {
	*job
	transfer
	seen seen
	// announces says that it has called AfterCommit.
	announces bool
}

func (t *teller) run() (replayed bool, err error) {
	readAndBook := func(tx *gorm.DB) error {
		if err := t.readAndMove(tx); err != nil {
			return err
		}
		return tx.Create(t.entry()).Error
	}
	switch t.Path {
	case viaAppLocks:
		err = applock.WithAppLocks(t.db, []string{lockName(t.From), lockName(t.To)}, readAndBook)
	case viaRecordLock:
		pair := []account{{ID: t.From}, {ID: t.To}}
		err = applock.WithRecordLock(t.db, &pair, func(tx *gorm.DB) error {
			if err := t.move(tx, pair[0], pair[1]); err != nil {
				return err
			}
			return tx.Create(t.entry()).Error
		})
	case viaModel:
		e := t.entry()
		e.before = func(tx *gorm.DB) error {
			err := t.readAndMove(tx)
			e.Seen = t.seen
			return err
		}
		err = t.db.Create(e).Error
	case viaOnce:
		op := once.Op{Resource: lockName(t.From), ID: strconv.FormatInt(t.ID, 10)}
		t.seen, replayed, err = once.Do(t.db, op, func(tx *gorm.DB) (seen, error) {
			err := readAndBook(tx)
			return t.seen, err
		}, applock.Also(lockName(t.To), applock.Exclusive))
	case viaFreeLocks:
		err = t.withFreePair(readAndBook)
	case viaAcquire:
		err = t.inOwnTransaction(readAndBook)
	case viaRun:
		// Only the context ties the statements to the transaction.
		err = applock.Run(t.db.Statement.Context, t.worker.joining, lockName(t.From), func(ctx context.Context) error {
			return readAndBook(t.worker.joining.WithContext(ctx))
		}, applock.Also(lockName(t.To), applock.Exclusive))
	case viaHTTP:
		err = t.serveHTTP([]string{lockName(t.From), lockName(t.To)}, false, func(r *http.Request) error { return readAndBook(applockhttp.Tx(r)) })
	}
	return replayed, err
}

// inOwnTransaction begins and commits through GORM alone, which does not say whether a commit that
// failed has reached the server.
func (t *teller) inOwnTransaction(fn func(tx *gorm.DB) error) error {
	var committing bool
	err := t.db.Transaction(func(tx *gorm.DB) error {
		err := applock.Acquire(tx, []string{lockName(t.From), lockName(t.To)})
		if err == nil {
			err = fn(tx)
		}
		committing = err == nil
		return err
	})
	if err != nil && committing {
		return errors.Join(applock.ErrCommitUnknown, err)
	}
	return err
}

// withFreePair moves the money between the first two of three accounts that are free.
func (t *teller) withFreePair(fn func(tx *gorm.DB) error) error {
	const pair = 2
	ids := []int64{t.From, t.To, t.Spare}
	names := []string{lockName(t.From), lockName(t.To), lockName(t.Spare)}
	ran, err := applock.WithFreeLocks(t.db, names, pair, func(tx *gorm.DB, taken []string) error {
		if len(taken) < pair {
			return errBusy
		}
		from, to := slices.Index(names, taken[0]), slices.Index(names, taken[1])
		if len(taken) > pair || from < 0 || to <= from {
			return t.worker.report(fmt.Errorf("WithFreeLocks took %q of %q", taken, names))
		}
		t.From, t.To = ids[from], ids[to]
		return fn(tx)
	})
	if err == nil && !ran {
		return errBusy
	}
	return err
}

func (t *teller) entry() *entry {
	return &entry{TransferID: t.ID, FromID: t.From, ToID: t.To, Seen: t.seen, abort: t.Abort}
}

func (t *teller) readAndMove(tx *gorm.DB) error {
	var pair []account
	if err := tx.Find(&pair, []int64{t.From, t.To}).Error; err != nil {
		return err
	}
	if pair[0].ID != t.From {
		slices.Reverse(pair)
	}
	return t.move(tx, pair[0], pair[1])
}

func (t *teller) move(tx *gorm.DB, from, to account) error {
	t.seen = seen{from.Balance, from.Version, to.Balance, to.Version}
	if err := t.pauseAt(beforeWrite, tx); err != nil {
		return err
	}
	for _, a := range []account{from.plus(-t.Amount), to.plus(t.Amount)} {
		if err := tx.Select("Balance", "Version").Updates(&a).Error; isSerializationFailure(err) {
			// At repeatable read PostgreSQL refuses the lost update, and Retry would hide that.
			return t.worker.report(fmt.Errorf("transfer %d read an old version of account %d: %w", t.ID, a.ID, err))
		} else if err != nil {
			return err
		}
	}
	if err := t.addAfterCommit(tx, from); err != nil || !t.Message {
		return err
	}
	return outbox.Add(tx, outbox.Message{Topic: "transfer", Key: lockName(t.From), Payload: strconv.AppendInt(nil, t.ID, 10)})
}

func isSerializationFailure(err error) bool {
	var state interface{ SQLState() string }
	return errors.As(err, &state) && state.SQLState() == "40001"
}

// addAfterCommit has the transfer announce its commit. A probe also looks for the commit from
// another connection, and adds a second announcement under a savepoint that it rolls back.
func (t *teller) addAfterCommit(tx *gorm.DB, read account) (err error) {
	if t.Path == viaAcquire && !t.worker.settings.seesOwnCommits() {
		return nil
	}
	t.announces = true
	var here place
	if t.Probe {
		if here, err = placeOf(tx); err != nil {
			return err
		}
	}
	announce := func() {
		t.worker.notify(notice{AfterCommit: t.ID})
		if t.Probe && t.stillShows(read, here) {
			_ = t.worker.report(fmt.Errorf("AfterCommit ran before transfer %d had committed", t.ID))
		}
	}
	if err := applock.AfterCommit(tx, announce); err != nil || !t.Probe {
		return err
	}
	errUndo := errors.New("back to the savepoint")
	err = tx.Transaction(func(tx *gorm.DB) error { return cmp.Or(applock.AfterCommit(tx, announce), errUndo) })
	if errors.Is(err, errUndo) {
		return nil
	}
	return err
}

// stillShows reports whether another connection finds the account as it was read. One to another
// server proves nothing, as that may lag.
func (t *teller) stillShows(read account, here place) bool {
	var now struct{ Version, Port int64 }
	err := t.db.Raw("SELECT version, "+placeColumns[t.db.Name()]+" FROM accounts WHERE id = ?", read.ID).Scan(&now).Error
	return err == nil && now.Port == here.Port && now.Version <= read.Version
}

func (a account) plus(amount int64) account { return account{a.ID, a.Balance + amount, a.Version + 1} }
