package applock_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func idsOfLines(batch []line) (ids []int) {
	for _, l := range batch {
		ids = append(ids, l.ID)
	}
	return ids
}

func TestBatchesComeInKeyOrderWithTheirNames(t *testing.T) {
	each(t, func(w *world) {
		rows := linesOfInvoices(9, 9)
		slices.Reverse(rows)
		w.tableOfRows(rows)
		var batch []line
		var got [][]int
		db := applock.Wrap(w.pool(applock.MaxLocks(3)).Where("id < 4").Or("id > 5"))
		require.NoError(w, db.LockInBatches(&batch, 3, func(tx *gorm.DB) error {
			got = append(got, idsOfLines(batch))
			for _, l := range batch {
				assert.Equal(w, applock.Exclusive, w.held(tx, applock.Name("invoice", l.InvoiceID)))
			}
			if len(got) > 1 {
				assert.Equal(w, applock.NoLock, w.held(tx, "invoice:1"), "each batch has its own transaction")
			}
			require.NoError(w, tx.Take(&line{}, 5).Error, "the conditions do not reach tx")
			return tx.Model(&batch).Update("amount", 1).Error
		}))
		assert.Equal(w, [][]int{{1, 2, 3}, {6, 7, 8}, {9}}, got)
		assert.Equal(w, 7, w.countWhere(&line{}, "amount = 1"))
	})
}

func TestBatchesWalkACompositeKey(t *testing.T) {
	each(t, func(w *world) {
		var want, got []stock
		for shop := range 3 { // 0 is a key like any other
			for _, code := range []string{"a", "b", "c"} {
				want = append(want, stock{shop, code, 5})
			}
		}
		w.tableOfRows(want)
		var batch []*stock
		require.NoError(w, applock.LockInBatches(w.db, &batch, 2, func(tx *gorm.DB) error {
			for _, s := range batch {
				got = append(got, *s)
				assert.Equal(w, applock.Exclusive, w.held(tx, applock.Name("stock", s.Shop, s.Code)))
			}
			require.LessOrEqual(w, len(got), len(want))
			return nil
		}))
		assert.Equal(w, want, got)
	})
}

func TestTwoWalkersDoNoRowTwice(t *testing.T) {
	each(t, func(w *world) {
		w.tableOfRows(linesOfInvoices(120, 30))
		inParallel(2, func(walker int) {
			var batch []line
			assert.NoError(w, applock.LockInBatches([]*gorm.DB{w.db, w.rival}[walker].Where("amount = 0"), &batch, 5+walker, func(tx *gorm.DB) error {
				assert.NotEmpty(w, batch)
				return tx.Model(&line{}).Where("id IN ?", idsOfLines(batch)).Update("amount", gorm.Expr("amount + 1")).Error
			}))
		})
		assert.Equal(w, 120, w.countWhere(&line{}, "amount = 1"))
	})
}

func TestBatchIsReloadedUnderItsLocks(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		var batch, got []line
		var walker <-chan error
		require.NoError(w, applock.WithAppLock(w.rival, "invoice:1", func(tx *gorm.DB) error {
			walker = start(func() error {
				return applock.LockInBatches(w.db.Where("amount < 40"), &batch, 2, func(tx *gorm.DB) error {
					for _, l := range batch {
						got = append(got, l)
						assert.Equal(w, applock.Exclusive, w.held(tx, applock.Name("invoice", l.InvoiceID)))
					}
					return nil
				})
			})
			w.await("the walker's wait or end", func() bool { return len(walker) > 0 || w.Waiters(w) == 1 })
			return errors.Join(tx.Save(&line{1, ptr(1), 99}).Error, tx.Save(&line{2, ptr(3), 21}).Error)
		}))
		require.NoError(w, <-walker)
		assert.Equal(w, []line{{2, ptr(3), 21}, {3, ptr(2), 30}}, got, "a short batch does not end the walk")
	}, servers...)
}

func TestFailedBatchRollsBackAndEndsTheWalk(t *testing.T) {
	each(t, func(w *world) {
		w.tableOfRows(linesOfInvoices(6, 6))
		var batch []line
		calls := 0
		assert.ErrorIs(w, applock.LockInBatches(w.db, &batch, 2, func(tx *gorm.DB) error {
			w.wroteRows(2, tx.Model(&batch).Update("amount", 1))
			if calls++; calls == 2 {
				return errBoom
			}
			return nil
		}), errBoom)
		assert.Equal(w, 2, calls)
		assert.Equal(w, 2, w.countWhere(&line{}, "amount = 1"), "the first batch stays")
		assert.False(w, w.busy("invoice:3"))
	})
}

func TestBatchesOfNoRowsAndOfBadInput(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		assert.NoError(w, applock.LockInBatches(w.db.Where("amount < 0"), &[]line{}, 5, w.mustNotRun))
		for _, size := range []int{0, -1} {
			assert.ErrorIs(w, applock.LockInBatches(w.db, &[]line{}, size, w.mustNotRun), applock.ErrInvalid, "size %d", size)
		}
		for _, dest := range []any{nil, []line{}, &line{}, &[]int{}, &[]counter{}} {
			assert.ErrorIs(w, applock.LockInBatches(w.db, dest, 5, w.mustNotRun), applock.ErrInvalid, "%T", dest)
		}
		assert.ErrorIs(w, applock.LockInBatches(w.db, &[]line{}, 5, nil), applock.ErrInvalid)
		assert.ErrorIs(w, applock.LockInBatches(w.Open(w), &[]line{}, 5, w.mustNotRun), applock.ErrNotInstalled)
	})
}
