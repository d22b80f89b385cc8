package applock_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// SQLite drops clause.Locking, and SQL Server refuses what GORM makes of it.
var rowLockers = []testdb.Engine{testdb.Postgres, testdb.MySQL}

func readForUpdate(tx *gorm.DB, options string) *gorm.DB {
	return tx.Clauses(clause.Locking{Strength: clause.LockingStrengthUpdate, Options: options})
}

func TestLockingReadTakesTheNamesFirst(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		tx := w.begin(w.db)
		var l line
		require.NoError(w, readForUpdate(tx, "").First(&l, 1).Error)
		require.Equal(w, applock.Exclusive, w.held(tx, "invoice:1"))
		assert.Equal(w, applock.NoLock, w.held(tx, "invoice:2"))

		other := start(func() error { return w.rival.Model(&line{ID: 1}).Update("amount", gorm.Expr("amount + 1")).Error })
		w.awaitServerWaiters(1)
		w.wroteRows(1, tx.Model(&l).Update("amount", l.Amount+1))
		require.NoError(w, tx.Commit().Error)
		assert.NoError(w, <-other)
		assert.Equal(w, 12, w.amountOfLine(1))
	}, rowLockers...)
}

func TestLockingReadLetsTheHolderWriteTheRow(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		var l line
		var reader <-chan error
		require.NoError(w, applock.WithAppLock(w.failOnStall(w.rival), "invoice:1", func(tx *gorm.DB) error {
			reader = start(func() error {
				return w.db.Transaction(func(tx *gorm.DB) error { return readForUpdate(tx, "").First(&l, 1).Error })
			})
			w.await("the read's wait or end", func() bool { return len(reader) > 0 || w.Waiters(w) == 1 })
			return tx.Model(&line{ID: 1}).Update("amount", 11).Error
		}))
		require.NoError(w, <-reader)
		assert.Equal(w, 11, l.Amount)
	}, rowLockers...)
}

func TestLockingReadLocksOnlyWithinItsLimit(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		tx := w.begin(w.db)
		var l line
		require.NoError(w, readForUpdate(tx, "").Where("amount < 40").Order("amount DESC").Take(&l).Error)
		assert.Equal(w, 3, l.ID)
		assert.Equal(w, []applock.Mode{applock.NoLock, applock.Exclusive}, []applock.Mode{w.held(tx, "invoice:1"), w.held(tx, "invoice:2")})
		assert.ErrorIs(w, readForUpdate(tx, "").First(&line{}, 99).Error, gorm.ErrRecordNotFound)
	}, rowLockers...)
}

func TestReadForShareTakesSharedNames(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		tx := w.begin(w.db)
		require.NoError(w, tx.Clauses(clause.Locking{Strength: clause.LockingStrengthShare}).First(&line{}, 1).Error)
		assert.True(w, w.busy("invoice:1"))
		assert.Equal(w, w.Engine == testdb.MySQL, w.busy("invoice:1", applock.Shared), "only MySQL lacks the mode")
	}, rowLockers...)
}

func TestReadWithNowaitFailsAtOnceOnABusyName(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		w.hold(w.rival, "invoice:1")
		tx := w.begin(w.failOnStall(w.pool(applock.Timeout(applock.Forever))))
		assert.ErrorIs(w, readForUpdate(tx, clause.LockingOptionsNoWait).First(&line{}, 1).Error, applock.ErrTimeout)
		require.NoError(w, readForUpdate(tx, clause.LockingOptionsNoWait).First(&line{}, 3).Error)
		assert.Equal(w, applock.Exclusive, w.held(tx, "invoice:2"))
	}, rowLockers...)
}

func TestReadWithSkipLockedSkipsBusyNames(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		w.hold(w.rival, "invoice:1")
		db := w.failOnStall(w.pool(applock.Timeout(applock.Forever)))
		for limit, want := range map[int][]line{-1: {{3, ptr(2), 30}, {4, nil, 40}}, 1: {{3, ptr(2), 30}}} {
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
				var got []line
				require.NoError(w, readForUpdate(tx, clause.LockingOptionsSkipLocked).Order("id").Limit(limit).Find(&got).Error)
				assert.Equal(w, want, got, "limit %d", limit)
				assert.Equal(w, applock.Exclusive, w.held(tx, "invoice:2"))
				return nil
			}))
		}
	}, rowLockers...)
}

func TestLockingReadPastMaxLocksRunsAsInPlainGORM(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		var all []line
		require.NoError(w, readForUpdate(w.begin(w.pool(applock.MaxLocks(1))), "").Find(&all).Error)
		assert.Len(w, all, 4)
	}, rowLockers...)
}

func TestOtherReadsTakeNoNames(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		db, events := w.recordedPool()
		require.NoError(w, readForUpdate(db, "").First(&line{}, 1).Error, "outside a transaction")
		tx := w.begin(db)
		require.NoError(w, tx.First(&line{}, 1).Error)
		require.NoError(w, readForUpdate(tx.WithContext(applock.SkipModelLocks(w.Context())), "").First(&line{}, 1).Error)
		assert.Empty(w, events.granted())
	}, rowLockers...)
}
