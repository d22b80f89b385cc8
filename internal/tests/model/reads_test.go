package model_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// SQLite drops clause.Locking, and SQL Server refuses what GORM makes of it.
var rowLockers = []testdb.Engine{testdb.Postgres, testdb.MySQL}

func readForUpdate(tx *gorm.DB, options string) *gorm.DB {
	return tx.Clauses(clause.Locking{Strength: clause.LockingStrengthUpdate, Options: options})
}

func TestLockingReadTakesTheNamesFirst(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		tx := w.Begin(w.DB)
		var l world.Line
		require.NoError(w, readForUpdate(tx, "").First(&l, 1).Error)
		require.Equal(w, applock.Exclusive, w.Held(tx, "invoice:1"))
		assert.Equal(w, applock.NoLock, w.Held(tx, "invoice:2"))

		other := world.Start(func() error { return w.Rival.Model(&world.Line{ID: 1}).Update("amount", gorm.Expr("amount + 1")).Error })
		w.AwaitServerWaiters(1)
		wroteRows(w, 1, tx.Model(&l).Update("amount", l.Amount+1))
		require.NoError(w, tx.Commit().Error)
		assert.NoError(w, <-other)
		assert.Equal(w, 12, amountOfLine(w, 1))
	}, rowLockers...)
}

func TestLockingReadLetsTheHolderWriteTheRow(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		var l world.Line
		var reader <-chan error
		require.NoError(w, applock.WithAppLock(failOnStall(w, w.Rival), "invoice:1", func(tx *gorm.DB) error {
			reader = world.Start(func() error {
				return w.DB.Transaction(func(tx *gorm.DB) error { return readForUpdate(tx, "").First(&l, 1).Error })
			})
			w.Await("the read's wait or end", func() bool { return len(reader) > 0 || w.Waiters(w) == 1 })
			return tx.Model(&world.Line{ID: 1}).Update("amount", 11).Error
		}))
		require.NoError(w, <-reader)
		assert.Equal(w, 11, l.Amount)
	}, rowLockers...)
}

func TestLockingReadLocksOnlyWithinItsLimit(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		tx := w.Begin(w.DB)
		var l world.Line
		require.NoError(w, readForUpdate(tx, "").Where("amount < 40").Order("amount DESC").Take(&l).Error)
		assert.Equal(w, 3, l.ID)
		assert.Equal(w, []applock.Mode{applock.NoLock, applock.Exclusive}, []applock.Mode{w.Held(tx, "invoice:1"), w.Held(tx, "invoice:2")})
		assert.ErrorIs(w, readForUpdate(tx, "").First(&world.Line{}, 99).Error, gorm.ErrRecordNotFound)
	}, rowLockers...)
}

func TestReadForShareTakesSharedNames(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		tx := w.Begin(w.DB)
		require.NoError(w, tx.Clauses(clause.Locking{Strength: clause.LockingStrengthShare}).First(&world.Line{}, 1).Error)
		assert.True(w, w.Busy("invoice:1"))
		assert.Equal(w, w.Engine == testdb.MySQL || w.Table, w.Busy("invoice:1", applock.Shared), "only MySQL and the table lack the mode")
	}, rowLockers...)
}

func TestReadWithNowaitFailsAtOnceOnABusyName(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		w.Hold(w.Rival, "invoice:1")
		tx := w.Begin(failOnStall(w, w.Pool(applock.Timeout(applock.Forever))))
		assert.ErrorIs(w, readForUpdate(tx, clause.LockingOptionsNoWait).First(&world.Line{}, 1).Error, applock.ErrTimeout)
		require.NoError(w, readForUpdate(tx, clause.LockingOptionsNoWait).First(&world.Line{}, 3).Error)
		assert.Equal(w, applock.Exclusive, w.Held(tx, "invoice:2"))
	}, rowLockers...)
}

func TestReadWithSkipLockedSkipsBusyNames(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		w.Hold(w.Rival, "invoice:1")
		db := failOnStall(w, w.Pool(applock.Timeout(applock.Forever)))
		for limit, want := range map[int][]world.Line{-1: {{ID: 3, InvoiceID: world.Ptr(2), Amount: 30}, {ID: 4, InvoiceID: nil, Amount: 40}}, 1: {{ID: 3, InvoiceID: world.Ptr(2), Amount: 30}}} {
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
				var got []world.Line
				require.NoError(w, readForUpdate(tx, clause.LockingOptionsSkipLocked).Order("id").Limit(limit).Find(&got).Error)
				assert.Equal(w, want, got, "limit %d", limit)
				assert.Equal(w, applock.Exclusive, w.Held(tx, "invoice:2"))
				return nil
			}))
		}
	}, rowLockers...)
}

func TestLockingReadPastMaxLocksRunsAsInPlainGORM(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		var all []world.Line
		require.NoError(w, readForUpdate(w.Begin(w.Pool(applock.MaxLocks(1))), "").Find(&all).Error)
		assert.Len(w, all, 4)
	}, rowLockers...)
}

func TestOtherReadsTakeNoNames(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db, events := recordedPool(w)
		require.NoError(w, readForUpdate(db, "").First(&world.Line{}, 1).Error, "outside a transaction")
		tx := w.Begin(db)
		require.NoError(w, tx.First(&world.Line{}, 1).Error)
		require.NoError(w, readForUpdate(tx.WithContext(applock.SkipModelLocks(w.Context())), "").First(&world.Line{}, 1).Error)
		assert.Empty(w, events.Granted())
	}, rowLockers...)
}
