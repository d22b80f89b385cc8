package applock_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestRecordLockLosesNoUpdate(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		inParallel(4, func(worker int) {
			add := func(db *gorm.DB) error {
				l := line{ID: 1}
				return applock.WithRecordLock(db, &l, func(tx *gorm.DB) error {
					var stored line // a plain read must be current too
					if err := tx.Take(&stored, 1).Error; err != nil {
						return err
					}
					assert.Equal(w, stored, l)
					l.Amount++
					return tx.Save(&l).Error
				})
			}
			db := []*gorm.DB{w.db, w.rival}[worker%2]
			for range 5 {
				assert.NoError(w, add(db))
				assert.NoError(w, db.Transaction(add))
			}
		})
		var l line
		require.NoError(w, w.db.Take(&l, 1).Error)
		assert.Equal(w, 10+40, l.Amount)
	})
}

func TestRecordLockReloadsIntoFreshValues(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		lines := []*line{{ID: 3, Amount: -1}, {ID: 4}, {ID: 1}}
		first := lines[0]
		require.NoError(w, applock.Wrap(w.db).WithRecordLock(&lines, func(tx *gorm.DB) error {
			assert.Equal(w, []*line{{3, ptr(2), 30}, {4, nil, 40}, {1, ptr(1), 10}}, lines)
			assert.Same(w, first, lines[0])
			assert.Equal(w, []applock.Mode{applock.Exclusive, applock.Exclusive, applock.NoLock},
				[]applock.Mode{w.held(tx, "invoice:1"), w.held(tx, "invoice:2"), w.held(tx, "invoice:3")})
			return nil
		}))

		inv, tries := invoiceNo(1), 0
		require.NoError(w, applock.WithRecordLock(w.db, inv, func(*gorm.DB) error {
			assert.Empty(w, inv.Status)
			assert.Empty(w, inv.Lines)
			if tries++; tries == 1 {
				inv.ID, inv.Status, inv.Lines = 2, "dirty", []line{{}}
				return applock.ErrDeadlock
			}
			return nil
		}, applock.Retry(1)))
		assert.EqualValues(w, 1, inv.ID)

		require.NoError(w, applock.WithRecordLock(w.db.Preload("Lines").Where("id < 2").Or("id = 3"), inv, func(tx *gorm.DB) error {
			assert.Len(w, inv.Lines, 2)
			return tx.WithContext(w.Context()).Take(&line{}, 2).Error
		}))
	})
}

func TestRecordLockRefusesOtherRows(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		for name, record := range map[string]any{
			"missing": invoiceNo(9), "deleted": invoiceNo(4), "one of several": &[]line{{ID: 1}, {ID: 9}},
			"another tenant's": &payment{ID: 1, TenantID: tenant(8)},
		} {
			assert.ErrorIs(w, applock.WithRecordLock(w.db, record, w.mustNotRun), gorm.ErrRecordNotFound, name)
		}
		assert.ErrorIs(w, applock.WithRecordLock(w.db.Where("status = ?", "paid"), invoiceNo(1), w.mustNotRun), gorm.ErrRecordNotFound)
		assert.NoError(w, applock.WithRecordLock(w.db.Unscoped(), invoiceNo(4), nothing))
		for _, record := range []any{nil, 7, line{ID: 1}, &line{}, (*line)(nil), &[]line{}, &[]*line{nil}, &counter{ID: 1}} {
			assert.ErrorIs(w, applock.WithRecordLock(w.db, record, w.mustNotRun), applock.ErrInvalid, "%#v", record)
		}
	})
}

func TestRecordLockIsCurrentInACallersOldSnapshot(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		tx := w.begin(w.db)
		require.NoError(w, tx.Take(&line{}).Error)
		require.NoError(w, w.rival.Model(invoiceNo(1)).Update("status", "paid").Error)
		require.NoError(w, w.rival.Create(&line{9, ptr(1), 0}).Error)
		inv := invoiceNo(1)
		require.NoError(w, applock.WithRecordLock(tx.Preload("Lines"), inv, nothing))
		assert.Equal(w, "paid", inv.Status)
		assert.Len(w, inv.Lines, 3)
	}, servers...)
}

func TestRecordLockTakesTheStoredSpelling(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		s := stock{Shop: 2, Code: "b"}
		require.NoError(w, applock.WithRecordLock(w.db, &s, func(tx *gorm.DB) error {
			assert.Equal(w, applock.Exclusive, w.held(tx, "stock:2:B"))
			return nil
		}))
		assert.Equal(w, stock{2, "B", 5}, s)
	}, testdb.MySQL, testdb.SQLServer)
}

func TestSharedRecordLocksRunTogether(t *testing.T) {
	each(t, func(w *world) {
		w.needsSharedModes()
		w.createModels()
		assert.NoError(w, applock.WithRecordLock(w.db, &line{ID: 1}, func(*gorm.DB) error {
			assert.True(w, w.busy("invoice:1"))
			return applock.WithRecordLock(w.rival, &line{ID: 1}, nothing, applock.Shared)
		}, applock.Shared))
	})
}
