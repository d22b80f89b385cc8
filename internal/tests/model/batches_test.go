package model_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func idsOfLines(batch []world.Line) (ids []int) {
	for _, l := range batch {
		ids = append(ids, l.ID)
	}
	return ids
}

func TestBatchesComeInKeyOrderWithTheirNames(t *testing.T) {
	world.Each(t, func(w *world.World) {
		rows := linesOfInvoices(9, 9)
		slices.Reverse(rows)
		tableOfRows(w, rows)
		var batch []world.Line
		var got [][]int
		db := applock.Wrap(w.Pool(applock.MaxLocks(3)).Where("id < 4").Or("id > 5"))
		require.NoError(w, db.LockInBatches(&batch, 3, func(tx *gorm.DB) error {
			got = append(got, idsOfLines(batch))
			for _, l := range batch {
				assert.Equal(w, applock.Exclusive, w.Held(tx, applock.Name("invoice", l.InvoiceID)))
			}
			if len(got) > 1 {
				assert.Equal(w, applock.NoLock, w.Held(tx, "invoice:1"), "each batch has its own transaction")
			}
			require.NoError(w, tx.Take(&world.Line{}, 5).Error, "the conditions do not reach tx")
			return tx.Model(&batch).Update("amount", 1).Error
		}))
		assert.Equal(w, [][]int{{1, 2, 3}, {6, 7, 8}, {9}}, got)
		assert.Equal(w, 7, countWhere(w, &world.Line{}, "amount = 1"))
	})
}

func TestBatchesWalkACompositeKey(t *testing.T) {
	world.Each(t, func(w *world.World) {
		var want, got []world.Stock
		for shop := range 3 { // 0 is a key like any other
			for _, code := range []string{"a", "b", "c"} {
				want = append(want, world.Stock{Shop: shop, Code: code, Units: 5})
			}
		}
		tableOfRows(w, want)
		var batch []*world.Stock
		require.NoError(w, applock.LockInBatches(w.DB, &batch, 2, func(tx *gorm.DB) error {
			for _, s := range batch {
				got = append(got, *s)
				assert.Equal(w, applock.Exclusive, w.Held(tx, applock.Name("stock", s.Shop, s.Code)))
			}
			require.LessOrEqual(w, len(got), len(want))
			return nil
		}))
		assert.Equal(w, want, got)
	})
}

func TestTwoWalkersDoNoRowTwice(t *testing.T) {
	world.Each(t, func(w *world.World) {
		tableOfRows(w, linesOfInvoices(120, 30))
		world.InParallel(2, func(walker int) {
			var batch []world.Line
			assert.NoError(w, applock.LockInBatches([]*gorm.DB{w.DB, w.Rival}[walker].Where("amount = 0"), &batch, 5+walker, func(tx *gorm.DB) error {
				assert.NotEmpty(w, batch)
				return tx.Model(&world.Line{}).Where("id IN ?", idsOfLines(batch)).Update("amount", gorm.Expr("amount + 1")).Error
			}))
		})
		assert.Equal(w, 120, countWhere(w, &world.Line{}, "amount = 1"))
	})
}

func TestBatchIsReloadedUnderItsLocks(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		var batch, got []world.Line
		var walker <-chan error
		require.NoError(w, applock.WithAppLock(w.Rival, "invoice:1", func(tx *gorm.DB) error {
			walker = world.Start(func() error {
				return applock.LockInBatches(w.DB.Where("amount < 40"), &batch, 2, func(tx *gorm.DB) error {
					for _, l := range batch {
						got = append(got, l)
						assert.Equal(w, applock.Exclusive, w.Held(tx, applock.Name("invoice", l.InvoiceID)))
					}
					return nil
				})
			})
			w.Await("the walker's wait or end", func() bool { return len(walker) > 0 || w.Waiters(w) == 1 })
			return errors.Join(tx.Save(&world.Line{ID: 1, InvoiceID: world.Ptr(1), Amount: 99}).Error, tx.Save(&world.Line{ID: 2, InvoiceID: world.Ptr(3), Amount: 21}).Error)
		}))
		require.NoError(w, <-walker)
		assert.Equal(w, []world.Line{{ID: 2, InvoiceID: world.Ptr(3), Amount: 21}, {ID: 3, InvoiceID: world.Ptr(2), Amount: 30}}, got, "a short batch does not end the walk")
	}, world.Servers...)
}

func TestFailedBatchRollsBackAndEndsTheWalk(t *testing.T) {
	world.Each(t, func(w *world.World) {
		tableOfRows(w, linesOfInvoices(6, 6))
		var batch []world.Line
		calls := 0
		assert.ErrorIs(w, applock.LockInBatches(w.DB, &batch, 2, func(tx *gorm.DB) error {
			wroteRows(w, 2, tx.Model(&batch).Update("amount", 1))
			if calls++; calls == 2 {
				return world.ErrBoom
			}
			return nil
		}), world.ErrBoom)
		assert.Equal(w, 2, calls)
		assert.Equal(w, 2, countWhere(w, &world.Line{}, "amount = 1"), "the first batch stays")
		assert.False(w, w.Busy("invoice:3"))
	})
}

func TestBatchesOfNoRowsAndOfBadInput(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		assert.NoError(w, applock.LockInBatches(w.DB.Where("amount < 0"), &[]world.Line{}, 5, w.MustNotRun))
		for _, size := range []int{0, -1} {
			assert.ErrorIs(w, applock.LockInBatches(w.DB, &[]world.Line{}, size, w.MustNotRun), applock.ErrInvalid, "size %d", size)
		}
		for _, dest := range []any{nil, []world.Line{}, &world.Line{}, &[]int{}, &[]world.Counter{}} {
			assert.ErrorIs(w, applock.LockInBatches(w.DB, dest, 5, w.MustNotRun), applock.ErrInvalid, "%T", dest)
		}
		assert.ErrorIs(w, applock.LockInBatches(w.DB, &[]world.Line{}, 5, nil), applock.ErrInvalid)
		assert.ErrorIs(w, applock.LockInBatches(w.Open(w), &[]world.Line{}, 5, w.MustNotRun), applock.ErrNotInstalled)
	})
}
