package applock_test

import (
	"context"
	"database/sql"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// unaware is a holder that learns of its loss from no heartbeat.
var unaware = applock.Heartbeat(time.Hour)

func fence(tx *gorm.DB) error { return applock.Wrap(tx).Fence() }

func (conformance) DeposedLeaderNeverCommitsBesideItsSuccessor(w *world) {
	w.needsSessionLocks()
	w.createCounter()
	steps := []string{"before BEGIN", "before Fence", "after Fence", "after the read", "after the write"}
	for killAt, step := range steps {
		before := w.total()
		h := w.lockSession(w.db, "leader", unaware)
		id := w.holderOf("leader")
		var successor <-chan error
		at := func(step int) {
			if step != killAt {
				return
			}
			w.Kill(w, id)
			w.awaitFree("leader")
			if step < 2 {
				require.NoError(w, applock.WithSessionLock(w.rival, "leader", func(context.Context) error { return increment(w.rival) }))
				return
			}
			assert.True(w, w.sessionBusy(w.rival, "leader"))
			assert.True(w, w.sessionBusy(w.rival, "leader", applock.Timeout(10*brief)))
			assert.False(w, w.busy("leader"), "a refused successor keeps nothing")
			successor = start(func() error {
				return applock.WithSessionLock(w.rival, "leader", func(context.Context) error { return increment(w.rival) })
			})
			w.awaitServerWaiters(1)
		}
		at(0)
		err := w.db.WithContext(h.Context()).Transaction(func(tx *gorm.DB) error {
			at(1)
			if err := fence(tx); err != nil {
				assert.Error(w, increment(tx.WithContext(w.Context())), "the transaction was rolled back")
				return err
			}
			at(2)
			var c counter
			require.NoError(w, tx.Take(&c, 1).Error)
			at(3)
			require.NoError(w, tx.Model(&c).Update("total", c.Total+1).Error)
			at(4)
			return nil
		})
		if successor == nil {
			assert.ErrorIs(w, err, applock.ErrLockLost, step)
			assert.Equal(w, 1, w.total()-before, step)
		} else {
			assert.NoError(w, err, step)
			assert.NoError(w, <-successor, step)
			assert.Equal(w, 2, w.total()-before, step)
		}
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
	}
}

func (conformance) FenceHoldsAtEveryLevelAndInAnyOrder(w *world) {
	w.needsSessionLocks()
	levels := []sql.IsolationLevel{sql.LevelDefault, sql.LevelRepeatableRead, sql.LevelSerializable}
	if w.Babelfish {
		levels = levels[:1]
	}
	for _, level := range levels {
		outer := w.lockSession(w.db, "a")
		inner := w.lockSession(w.db.WithContext(outer.Context()), "b", applock.Slots(2))
		require.NoError(w, applock.WithAppLock(w.db.WithContext(inner.Context()), "m", func(tx *gorm.DB) error {
			require.NoError(w, fence(tx))
			require.NoError(w, fence(tx))
			require.NoError(w, outer.Release())
			assert.True(w, w.sessionBusy(w.rival, "a"))
			assert.True(w, w.sessionBusy(w.db, "a"))
			assert.True(w, w.busy("b:%fence"))
			return fence(tx)
		}, applock.Isolation(level), applock.StrictOrder()))
		assert.False(w, w.sessionBusy(w.rival, "a"))
		require.NoError(w, inner.Release())
	}
}

func (conformance) SlotWithAFencedTransactionIsPassedOver(w *world) {
	w.needsSessionLocks()
	two := applock.Slots(2)
	h := w.lockSession(w.db, "export", two)
	require.NoError(w, w.db.WithContext(context.WithoutCancel(h.Context())).Transaction(func(tx *gorm.DB) error {
		require.NoError(w, fence(tx))
		require.NoError(w, h.Release())
		w.lockSession(w.rival, "export", two)
		assert.True(w, w.busy("export:%slot2"))
		assert.True(w, w.sessionBusy(w.rival, "export", two))
		return nil
	}))
	assert.False(w, w.sessionBusy(w.rival, "export", two))
}

func (conformance) FencedTransactionsRunTogether(w *world) {
	w.needsSharedModes()
	db := w.db.WithContext(w.lockSession(w.db, "leader").Context())
	assert.NoError(w, db.Transaction(func(tx *gorm.DB) error {
		require.NoError(w, fence(tx))
		return db.Transaction(fence)
	}))
}

func (conformance) FenceNeedsASessionLock(w *world) {
	w.needsSessionLocks()
	assert.ErrorIs(w, w.db.Transaction(fence), applock.ErrNotHeld)
	h := w.lockSession(w.db, "leader")
	require.NoError(w, h.Release())
	assert.ErrorIs(w, w.db.WithContext(context.WithoutCancel(h.Context())).Transaction(fence), applock.ErrNotHeld)
}

func TestFenceFromAnotherPool(t *testing.T) {
	each(t, func(w *world) {
		h := w.lockSession(w.db, "leader")
		assert.NoError(w, w.rival.WithContext(h.Context()).Transaction(fence))

		w.skipOnBabelfish("has one lock space for all databases")
		elsewhere := newWorld(w.T, testdb.New(w, w.Engine))
		assert.ErrorIs(w, elsewhere.db.WithContext(h.Context()).Transaction(fence), applock.ErrUnsupported)
		assert.NoError(w, w.db.WithContext(h.Context()).Transaction(fence))
		assert.NoError(w, h.Release())
	}, servers...)
}
