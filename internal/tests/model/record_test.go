package model_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestRecordLockLosesNoUpdate(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		world.InParallel(4, func(worker int) {
			add := func(db *gorm.DB) error {
				l := world.Line{ID: 1}
				return applock.WithRecordLock(db, &l, func(tx *gorm.DB) error {
					var stored world.Line // a plain read must be current too
					if err := tx.Take(&stored, 1).Error; err != nil {
						return err
					}
					assert.Equal(w, stored, l)
					l.Amount++
					return tx.Save(&l).Error
				})
			}
			db := []*gorm.DB{w.DB, w.Rival}[worker%2]
			for range 5 {
				assert.NoError(w, add(db))
				assert.NoError(w, db.Transaction(add))
			}
		})
		var l world.Line
		require.NoError(w, w.DB.Take(&l, 1).Error)
		assert.Equal(w, 10+40, l.Amount)
	})
}

func TestRecordLockReloadsIntoFreshValues(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		lines := []*world.Line{{ID: 3, Amount: -1}, {ID: 4}, {ID: 1}}
		first := lines[0]
		require.NoError(w, applock.Wrap(w.DB).WithRecordLock(&lines, func(tx *gorm.DB) error {
			assert.Equal(w, []*world.Line{{ID: 3, InvoiceID: world.Ptr(2), Amount: 30}, {ID: 4, InvoiceID: nil, Amount: 40}, {ID: 1, InvoiceID: world.Ptr(1), Amount: 10}}, lines)
			assert.Same(w, first, lines[0])
			assert.Equal(w, []applock.Mode{applock.Exclusive, applock.Exclusive, applock.NoLock},
				[]applock.Mode{w.Held(tx, "invoice:1"), w.Held(tx, "invoice:2"), w.Held(tx, "invoice:3")})
			return nil
		}))

		inv, tries := world.InvoiceNo(1), 0
		require.NoError(w, applock.WithRecordLock(w.DB, inv, func(*gorm.DB) error {
			assert.Empty(w, inv.Status)
			assert.Empty(w, inv.Lines)
			if tries++; tries == 1 {
				inv.ID, inv.Status, inv.Lines = 2, "dirty", []world.Line{{}}
				return applock.ErrDeadlock
			}
			return nil
		}, applock.Retry(1)))
		assert.EqualValues(w, 1, inv.ID)

		require.NoError(w, applock.WithRecordLock(w.DB.Preload("Lines").Where("id < 2").Or("id = 3"), inv, func(tx *gorm.DB) error {
			assert.Len(w, inv.Lines, 2)
			return tx.WithContext(w.Context()).Take(&world.Line{}, 2).Error
		}))
	})
}

func TestRecordLockRefusesOtherRows(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		for name, record := range map[string]any{
			"missing": world.InvoiceNo(9), "deleted": world.InvoiceNo(4), "one of several": &[]world.Line{{ID: 1}, {ID: 9}},
			"another tenant's": &world.Payment{ID: 1, TenantID: world.Tenant(8)},
		} {
			assert.ErrorIs(w, applock.WithRecordLock(w.DB, record, w.MustNotRun), gorm.ErrRecordNotFound, name)
		}
		assert.ErrorIs(w, applock.WithRecordLock(w.DB.Where("status = ?", "paid"), world.InvoiceNo(1), w.MustNotRun), gorm.ErrRecordNotFound)
		assert.NoError(w, applock.WithRecordLock(w.DB.Unscoped(), world.InvoiceNo(4), world.Nothing))
		for _, record := range []any{nil, 7, world.Line{ID: 1}, &world.Line{}, (*world.Line)(nil), &[]world.Line{}, &[]*world.Line{nil}, &world.Counter{ID: 1}} {
			assert.ErrorIs(w, applock.WithRecordLock(w.DB, record, w.MustNotRun), applock.ErrInvalid, "%#v", record)
		}
	})
}

func TestRecordLockIsCurrentInACallersOldSnapshot(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		tx := w.Begin(w.DB)
		require.NoError(w, tx.Take(&world.Line{}).Error)
		require.NoError(w, w.Rival.Model(world.InvoiceNo(1)).Update("status", "paid").Error)
		require.NoError(w, w.Rival.Create(&world.Line{ID: 9, InvoiceID: world.Ptr(1), Amount: 0}).Error)
		inv := world.InvoiceNo(1)
		if refusesOldSnapshots(w) {
			assert.ErrorIs(w, applock.WithRecordLock(tx, inv, w.MustNotRun), applock.ErrStaleSnapshot)
			return
		}
		require.NoError(w, applock.WithRecordLock(tx.Preload("Lines"), inv, world.Nothing))
		assert.Equal(w, "paid", inv.Status)
		assert.Len(w, inv.Lines, 3)
	}, world.Servers...)
}

func TestRecordLockTakesTheStoredSpelling(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		s := world.Stock{Shop: 2, Code: "b"}
		require.NoError(w, applock.WithRecordLock(w.DB, &s, func(tx *gorm.DB) error {
			assert.Equal(w, applock.Exclusive, w.Held(tx, "stock:2:B"))
			return nil
		}))
		assert.Equal(w, world.Stock{Shop: 2, Code: "B", Units: 5}, s)
	}, testdb.MySQL, testdb.SQLServer)
}

func TestSharedRecordLocksRunTogether(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.NeedsSharedModes()
		w.CreateModels()
		assert.NoError(w, applock.WithRecordLock(w.DB, &world.Line{ID: 1}, func(*gorm.DB) error {
			assert.True(w, w.Busy("invoice:1"))
			return applock.WithRecordLock(w.Rival, &world.Line{ID: 1}, world.Nothing, applock.Shared)
		}, applock.Shared))
	})
}
