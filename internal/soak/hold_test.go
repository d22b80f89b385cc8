package soak_test

import (
	"context"
	"database/sql"
	"errors"
	"math/rand/v2"
	"net/http"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

const (
	shardCount    = 4
	semaphoreName = "export"
	slotCount     = 2
	marksPerHold  = 2
)

func shardName(shard int) string { return applock.Name("shard", shard) }

// mark is a row that a holder writes. The server gives out IDs in order of time, whichever
// transaction asks, so a term's first and last marks say when it held its lock.
type mark struct {
	ID   int64  `gorm:"primaryKey;index:by_name,priority:2"`
	Name string `gorm:"size:20;index:by_name,priority:1"`
	// Term is one grant of the lock. RequestID is 0 for the leader.
	Term, RequestID int64
	Shared          bool
	// Previous is the name's latest mark, as the writer read it. Slot holders do not read it.
	Previous int64
}

func newTerm() int64 { return rand.Int64() }

func (j *job) runHold() (err error) {
	mode, slots := applock.Exclusive, applock.Slots(slotCount)
	if j.Hold.Shared {
		mode = applock.Shared
	}
	if j.worker.settings.NoSlotLimit {
		slots = applock.Slots(100)
	}
	var h *applock.Handle
	switch j.Path {
	case viaTransactionSlot:
		return applock.WithAppLock(j.db, j.Hold.Name, j.markInTransaction, slots)
	case viaLead:
		return applock.Lead(j.db, j.Hold.Name, j.markUnderSessionLock, j.worker.countLosses())
	case viaSessionSlot:
		return j.worker.countLoss(applock.WithSessionLock(j.db, j.Hold.Name, j.markUnderSessionLock, slots))
	case viaSessionLock:
		return j.worker.countLoss(applock.WithSessionLock(j.db, j.Hold.Name, j.markUnderSessionLock, mode))
	case viaHTTPSession:
		return j.worker.countLoss(j.serveHTTP([]string{j.Hold.Name}, true, func(r *http.Request) error { return j.markUnderSessionLock(r.Context()) }))
	case viaHandle:
		h, err = applock.LockSession(j.db, j.Hold.Name, mode)
	case viaTry:
		var ok bool
		if h, ok, err = applock.TryLockSession(j.db, j.Hold.Name, mode); err == nil && !ok {
			err = errBusy
		}
	}
	if err != nil {
		return err
	}
	err = j.markUnderSessionLock(h.Context())
	return errors.Join(err, j.worker.countLoss(h.Release()))
}

func (j *job) newMark() mark {
	return mark{Name: j.Hold.Name, Term: j.term, RequestID: j.ID, Shared: j.Hold.Shared}
}

func (j *job) markInTransaction(tx *gorm.DB) error {
	j.term = newTerm()
	if err := tx.Create(new(j.newMark())).Error; err != nil {
		return err
	}
	if err := j.pauseAt(beforeWrite, tx); err != nil {
		return err
	}
	return tx.Create(new(j.newMark())).Error
}

// markUnderSessionLock writes each mark in a transaction of its own.
func (j *job) markUnderSessionLock(held context.Context) error {
	j.term = newTerm()
	ctx := held
	if j.Hold.IgnoreLoss {
		ctx = context.WithoutCancel(ctx)
	}
	if err := j.worker.writeFenced(ctx, j.newMark(), nil); err != nil {
		return err
	}
	if j.Pause == beforeMove {
		return j.markOnNewServer(ctx, held)
	}
	if err := j.pauseAt(beforeFence, nil); err != nil {
		return err
	}
	return j.worker.writeFenced(ctx, j.newMark(), func(tx *gorm.DB) error { return j.pauseAt(beforeWrite, tx) })
}

func (w *worker) writeFenced(ctx context.Context, m mark, afterRead func(tx *gorm.DB) error) error {
	return w.db.WithContext(ctx).Transaction(func(tx *gorm.DB) error { return w.markFenced(tx, m, afterRead) },
		&sql.TxOptions{Isolation: w.settings.Isolation})
}

// markFenced takes no row lock, so only the session lock of tx's context and Fence keep its writers in order.
func (w *worker) markFenced(tx *gorm.DB, m mark, afterRead func(tx *gorm.DB) error) error {
	err := w.fence(tx)
	if err == nil && m.Name != semaphoreName {
		err = tx.Raw("SELECT COALESCE(MAX(id), 0) FROM marks WHERE name = ?", m.Name).Scan(&m.Previous).Error
	}
	if err == nil && afterRead != nil {
		err = afterRead(tx)
	}
	if err != nil {
		return err
	}
	return tx.Create(&m).Error
}

func (w *worker) fence(tx *gorm.DB) error {
	if w.settings.NoFence {
		return nil
	}
	return applock.Fence(tx)
}

// countLoss tells the test if err is the loss of a session lock, and returns it.
func (w *worker) countLoss(err error) error {
	if errors.Is(err, applock.ErrLockLost) {
		w.notify(notice{LockLost: true})
	}
	return err
}

// countLosses is for Lead, which tells only its observers.
func (w *worker) countLosses() applock.Option { return applock.Observe(lossCounter{w}) }

type lossCounter struct{ *worker }

func (c lossCounter) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventRetry && e.Session {
		_ = c.countLoss(e.Err)
	}
}
