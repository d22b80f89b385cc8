package model_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestWriteWithNoSpareConnectionLetsTheHolderFinish(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		var writer <-chan error
		assert.NoError(w, applock.WithAppLock(failOnStall(w, w.Rival), "invoice:1", func(tx *gorm.DB) error {
			writer = world.Start(func() error {
				return w.DB.Transaction(func(tx *gorm.DB) error {
					return tx.Model(&world.Line{ID: 1}).Update("amount", gorm.Expr("amount * 2")).Error
				})
			})
			w.AwaitServerWaiters(1)
			return tx.Model(&world.Line{ID: 1}).Update("amount", 11).Error
		}))
		assert.NoError(w, <-writer)
		assert.Equal(w, 22, amountOfLine(w, 1))
	}, world.Servers...)
}

func TestSubqueriesInsideLocksNeedNoSpareConnection(t *testing.T) {
	const workers, rounds = 8, 25
	world.Each(t, func(w *world.World) {
		tableOfRows(w, make([]world.Invoice, workers))
		tableOfRows(w, linesOfInvoices(workers, workers))
		world.SQLDB(w, w.DB).SetMaxOpenConns(4)
		world.InParallel(workers, func(worker int) {
			for range rounds {
				if !assert.NoError(w, applock.WithAppLock(w.DB, applock.Name("batch", worker), func(tx *gorm.DB) error {
					parent := tx.Model(&world.Invoice{}).Select("id").Where("id = ?", 1+worker)
					return tx.Model(&world.Line{}).Where("id = ? AND invoice_id IN (?)", 1+worker, parent).Update("amount", gorm.Expr("amount + 1")).Error
				})) {
					return
				}
			}
		})
		assert.Equal(w, workers, countWhere(w, &world.Line{}, "amount = ?", rounds))
	})
}

func TestGoroutinesWriteModelsThroughOneTransaction(t *testing.T) {
	const workers, rounds = 8, 10
	world.Each(t, func(w *world.World) {
		tableOfRows(w, linesOfInvoices(workers, workers))
		write := func(tx *gorm.DB) error {
			world.InParallel(workers, func(worker int) {
				for range rounds {
					if !wroteRows(w, 1, tx.Model(&world.Line{ID: 1 + worker}).Update("amount", gorm.Expr("amount + 1"))) {
						return
					}
				}
			})
			return nil
		}
		require.NoError(w, w.DB.Transaction(write))
		require.NoError(w, applock.WithAppLock(w.DB, "batch", write))
		assert.Equal(w, workers, countWhere(w, &world.Line{}, "amount = ?", 2*rounds))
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
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&lateOwned{}))
		pool := world.SQLDB(w, w.DB)
		pool.SetMaxOpenConns(8)
		release := w.Hold(w.Rival, "owner:hot")
		var waiters []<-chan error
		for id := range creates {
			waiters = append(waiters, world.Start(func() error { return w.DB.Create(&lateOwned{ID: 1 + id, Login: "hot"}).Error }))
		}
		w.Await("all wait for the name, or the pool is full of them", func() bool {
			return len(world.LocalInfo(w.DB, "owner:hot")) >= pool.Stats().MaxOpenConnections
		})
		wroteRows(w, 1, failOnStall(w, w.DB).Create(&lateOwned{ID: 99, Login: "cold"}))
		release()
		for _, waiter := range waiters {
			assert.NoError(w, <-waiter)
		}
		assert.Equal(w, creates, countWhere(w, &lateOwned{}, "owner = 'hot'"))
	}, world.Servers...)
}

func TestNameFromAHookSharesTheStatementsTimeout(t *testing.T) {
	const timeout, firstWait = 4 * time.Second, 3500 * time.Millisecond
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&lateOwned{}))
		db := w.Pool(applock.Timeout(timeout))
		w.Hold(w.Rival, "owner:hot")
		release := w.Hold(w.Rival, "first")
		began := time.Now()
		create := world.Start(func() error { return db.Scopes(applock.Lock("first")).Create(&lateOwned{ID: 1, Login: "hot"}).Error })
		time.Sleep(firstWait) // what it spends of the timeout
		release()
		assert.ErrorIs(w, <-create, applock.ErrTimeout)
		assert.Less(w, time.Since(began), firstWait+timeout-250*time.Millisecond, "the timeout started again")
	}, world.Servers...)
}
