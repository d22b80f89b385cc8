package applock_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func TestWriteWithNoSpareConnectionLetsTheHolderFinish(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		sqlDB(w, w.db).SetMaxOpenConns(1)
		var writer <-chan error
		assert.NoError(w, applock.WithAppLock(w.failOnStall(w.rival), "invoice:1", func(tx *gorm.DB) error {
			writer = start(func() error {
				return w.db.Transaction(func(tx *gorm.DB) error {
					return tx.Model(&line{ID: 1}).Update("amount", gorm.Expr("amount * 2")).Error
				})
			})
			w.awaitServerWaiters(1)
			return tx.Model(&line{ID: 1}).Update("amount", 11).Error
		}))
		assert.NoError(w, <-writer)
		assert.Equal(w, 22, w.amountOfLine(1))
	}, servers...)
}

func TestSubqueriesInsideLocksNeedNoSpareConnection(t *testing.T) {
	const workers, rounds = 8, 25
	each(t, func(w *world) {
		w.tableOfRows(make([]invoice, workers))
		w.tableOfRows(linesOfInvoices(workers, workers))
		sqlDB(w, w.db).SetMaxOpenConns(4)
		inParallel(workers, func(worker int) {
			for range rounds {
				if !assert.NoError(w, applock.WithAppLock(w.db, applock.Name("batch", worker), func(tx *gorm.DB) error {
					parent := tx.Model(&invoice{}).Select("id").Where("id = ?", 1+worker)
					return tx.Model(&line{}).Where("id = ? AND invoice_id IN (?)", 1+worker, parent).Update("amount", gorm.Expr("amount + 1")).Error
				})) {
					return
				}
			}
		})
		assert.Equal(w, workers, w.countWhere(&line{}, "amount = ?", rounds))
	})
}

func TestGoroutinesWriteModelsThroughOneTransaction(t *testing.T) {
	const workers, rounds = 8, 10
	each(t, func(w *world) {
		w.tableOfRows(linesOfInvoices(workers, workers))
		write := func(tx *gorm.DB) error {
			inParallel(workers, func(worker int) {
				for range rounds {
					if !w.wroteRows(1, tx.Model(&line{ID: 1 + worker}).Update("amount", gorm.Expr("amount + 1"))) {
						return
					}
				}
			})
			return nil
		}
		require.NoError(w, w.db.Transaction(write))
		require.NoError(w, applock.WithAppLock(w.db, "batch", write))
		assert.Equal(w, workers, w.countWhere(&line{}, "amount = ?", 2*rounds))
	})
}

// lateOwned gets its template's field in a hook.
type lateOwned struct {
	ID    int    `gorm:"primaryKey;autoIncrement:false"`
	Owner string `gorm:"size:20"`
	Login string `gorm:"size:20"`
}

func (lateOwned) AppLocks() []applock.Template { return []applock.Template{{Name: "owner:{Owner}"}} }

func (o *lateOwned) BeforeCreate(*gorm.DB) error {
	o.Owner = o.Login
	return nil
}

func TestNameFromAHookDoesNotFillThePool(t *testing.T) {
	const creates = 12
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&lateOwned{}))
		pool := sqlDB(w, w.db)
		pool.SetMaxOpenConns(8)
		release := w.hold(w.rival, "owner:hot")
		var waiters []<-chan error
		for id := range creates {
			waiters = append(waiters, start(func() error { return w.db.Create(&lateOwned{ID: 1 + id, Login: "hot"}).Error }))
		}
		w.await("all wait for the name, or the pool is full of them", func() bool {
			return len(localInfo(w.db, "owner:hot")) >= pool.Stats().MaxOpenConnections
		})
		w.wroteRows(1, w.failOnStall(w.db).Create(&lateOwned{ID: 99, Login: "cold"}))
		release()
		for _, waiter := range waiters {
			assert.NoError(w, <-waiter)
		}
		assert.Equal(w, creates, w.countWhere(&lateOwned{}, "owner = 'hot'"))
	}, servers...)
}

func TestNameFromAHookSharesTheStatementsTimeout(t *testing.T) {
	const timeout, firstWait = 4 * time.Second, 3500 * time.Millisecond
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&lateOwned{}))
		db := w.pool(applock.Timeout(timeout))
		w.hold(w.rival, "owner:hot")
		release := w.hold(w.rival, "first")
		began := time.Now()
		create := start(func() error { return db.Scopes(applock.Lock("first")).Create(&lateOwned{ID: 1, Login: "hot"}).Error })
		time.Sleep(firstWait) // what it spends of the timeout
		release()
		assert.ErrorIs(w, <-create, applock.ErrTimeout)
		assert.Less(w, time.Since(began), firstWait+timeout-250*time.Millisecond, "the timeout started again")
	}, servers...)
}
