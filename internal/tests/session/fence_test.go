package session_test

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
	"github.com/gorm-applock/applock/internal/tests/world"
)

// unaware is a holder that learns of its loss from no heartbeat.
var unaware = applock.Heartbeat(time.Hour)

func fence(tx *gorm.DB) error { return applock.Wrap(tx).Fence() }

func (conformance) DeposedLeaderNeverCommitsBesideItsSuccessor(w *world.World) {
	needsSessionLocks(w)
	w.CreateCounter()
	steps := []string{"before BEGIN", "before Fence", "after Fence", "after the read", "after the write"}
	for killAt, step := range steps {
		before := w.Total()
		h := w.LockSession(w.DB, "leader", unaware)
		id := holderOf(w, "leader")
		var successor <-chan error
		at := func(step int) {
			if step != killAt {
				return
			}
			w.Kill(w, id)
			w.AwaitFree("leader")
			if step < 2 {
				require.NoError(w, applock.WithSessionLock(w.Rival, "leader", func(context.Context) error { return world.Increment(w.Rival) }))
				return
			}
			assert.True(w, sessionBusy(w, w.Rival, "leader"))
			assert.True(w, sessionBusy(w, w.Rival, "leader", applock.Timeout(10*world.Brief)))
			assert.False(w, w.Busy("leader"), "a refused successor keeps nothing")
			successor = world.Start(func() error {
				return applock.WithSessionLock(w.Rival, "leader", func(context.Context) error { return world.Increment(w.Rival) })
			})
			w.AwaitServerWaiters(1)
		}
		at(0)
		err := w.DB.WithContext(h.Context()).Transaction(func(tx *gorm.DB) error {
			at(1)
			if err := fence(tx); err != nil {
				assert.Error(w, world.Increment(tx.WithContext(w.Context())), "the transaction was rolled back")
				return err
			}
			at(2)
			var c world.Counter
			require.NoError(w, tx.Take(&c, 1).Error)
			at(3)
			require.NoError(w, tx.Model(&c).Update("total", c.Total+1).Error)
			at(4)
			return nil
		})
		if successor == nil {
			assert.ErrorIs(w, err, applock.ErrLockLost, step)
			assert.Equal(w, 1, w.Total()-before, step)
		} else {
			assert.NoError(w, err, step)
			assert.NoError(w, <-successor, step)
			assert.Equal(w, 2, w.Total()-before, step)
		}
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
	}
}

func (conformance) FenceHoldsAtEveryLevelAndInAnyOrder(w *world.World) {
	needsSessionLocks(w)
	w.SkipWithTable("cannot end a lease beside another writer", testdb.SQLite)
	levels := []sql.IsolationLevel{sql.LevelDefault, sql.LevelRepeatableRead, sql.LevelSerializable}
	if w.Babelfish {
		levels = levels[:1]
	}
	for _, level := range levels {
		outer := w.LockSession(w.DB, "a")
		semaphore := applock.Name("b", int(level)) // a slot that was used for long would rest
		inner := w.LockSession(w.DB.WithContext(outer.Context()), semaphore, applock.Slots(2))
		require.NoError(w, applock.WithAppLock(w.DB.WithContext(inner.Context()), "m", func(tx *gorm.DB) error {
			require.NoError(w, fence(tx))
			require.NoError(w, fence(tx))
			require.NoError(w, outer.Release())
			assert.True(w, sessionBusy(w, w.Rival, "a"))
			assert.True(w, sessionBusy(w, w.DB, "a"))
			assert.True(w, w.Busy(semaphore+":%fence"))
			return fence(tx)
		}, applock.Isolation(level), applock.StrictOrder()))
		assert.False(w, sessionBusy(w, w.Rival, "a"))
		require.NoError(w, inner.Release())
	}
}

func (conformance) SlotWithAFencedTransactionIsPassedOver(w *world.World) {
	needsSessionLocks(w)
	w.SkipWithTable("cannot end a lease beside another writer", testdb.SQLite)
	two := applock.Slots(2)
	h := w.LockSession(w.DB, "export", two)
	require.NoError(w, w.DB.WithContext(context.WithoutCancel(h.Context())).Transaction(func(tx *gorm.DB) error {
		require.NoError(w, fence(tx))
		require.NoError(w, h.Release())
		w.LockSession(w.Rival, "export", two)
		assert.True(w, w.Busy("export:%slot2"))
		assert.True(w, sessionBusy(w, w.Rival, "export", two))
		return nil
	}))
	assert.False(w, sessionBusy(w, w.Rival, "export", two))
}

func (conformance) FencedTransactionsRunTogether(w *world.World) {
	w.NeedsSharedModes()
	db := w.DB.WithContext(w.LockSession(w.DB, "leader").Context())
	assert.NoError(w, db.Transaction(func(tx *gorm.DB) error {
		require.NoError(w, fence(tx))
		return db.Transaction(fence)
	}))
}

func (conformance) FenceNeedsASessionLock(w *world.World) {
	needsSessionLocks(w)
	assert.ErrorIs(w, w.DB.Transaction(fence), applock.ErrNotHeld)
	h := w.LockSession(w.DB, "leader")
	require.NoError(w, h.Release())
	assert.ErrorIs(w, w.DB.WithContext(context.WithoutCancel(h.Context())).Transaction(fence), applock.ErrNotHeld)
}

func TestFenceFromAnotherPool(t *testing.T) {
	world.Each(t, func(w *world.World) {
		h := w.LockSession(w.DB, "leader")
		assert.NoError(w, w.Rival.WithContext(h.Context()).Transaction(fence))

		w.SkipOnBabelfish("has one lock space for all databases")
		elsewhere := world.New(w.T, testdb.New(w, w.Engine))
		assert.ErrorIs(w, elsewhere.DB.WithContext(h.Context()).Transaction(fence), applock.ErrUnsupported)
		assert.NoError(w, w.DB.WithContext(h.Context()).Transaction(fence))
		assert.NoError(w, h.Release())
	}, world.Servers...)
}

func TestNothingCommitsAfterAFailedFence(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		h := w.LockSession(w.DB, "leader", unaware)
		w.Kill(w, holderOf(w, "leader"))
		w.AwaitFree("leader")
		// The end of the handle's context would also roll back, sooner or later.
		db := w.DB.WithContext(context.WithoutCancel(h.Context()))
		ignoresTheLoss := func(tx *gorm.DB) error {
			require.NoError(w, world.Increment(tx))
			assert.ErrorIs(w, fence(tx), applock.ErrLockLost)
			return nil
		}
		assert.Error(w, db.Transaction(ignoresTheLoss), "Fence finds the loss")
		assert.Error(w, db.Transaction(ignoresTheLoss), "the loss is known")
		assert.ErrorIs(w, applock.WithAppLock(db, "a", ignoresTheLoss), applock.ErrLockLost)
		assert.Zero(w, w.Total())
	}, world.Servers...)
}

func TestReleasedInnerLockDoesNotPassFence(t *testing.T) {
	world.Each(t, func(w *world.World) {
		outer := w.LockSession(w.DB, "outer")
		inner := w.LockSession(w.DB.WithContext(outer.Context()), "inner")
		db := w.DB.WithContext(context.WithoutCancel(inner.Context()))
		require.NoError(w, db.Transaction(fence))
		require.NoError(w, inner.Release())
		assert.ErrorIs(w, db.Transaction(fence), applock.ErrNotHeld)
		assert.NoError(w, w.DB.WithContext(outer.Context()).Transaction(fence))
	}, world.Servers...)
}
