package transaction_test

import (
	"errors"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
	"github.com/gorm-applock/applock/outbox"
)

func TestGoroutinesShareALockedTransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, outbox.Migrate(w.Rival))
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			world.InParallel(4, func(int) {
				for _, name := range world.Numbered(25) {
					assert.NoError(w, applock.Acquire(tx, []string{name}))
					assert.NoError(w, outbox.Add(tx, outbox.Message{Topic: "t"}))
					if w.Engine == testdb.MySQL { // which has the next statement ask for the transaction's state
						assert.ErrorContains(w, tx.Exec("INSERT INTO counters VALUES (1, 0)").Error, "Duplicate")
					}
				}
			})
			return nil
		}))
		assert.EqualValues(w, 100, rowsIn(w, "applock_outbox"))
		assert.NoError(w, applock.WithAppLocks(w.Rival, world.Numbered(25), world.Nothing, world.NoWait), "each name was taken once, and released")
	})
}

func TestStatementBehindADeadlocksVictimIsNotSent(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, w.Rival.Create(&world.Counter{ID: 2}).Error)
		heavy, arrived := w.Begin(w.Rival), make(chan struct{})
		for range 20 { // InnoDB rolls back the lighter transaction
			require.NoError(w, heavy.Exec("UPDATE counters SET total = total + 1 WHERE id = 2").Error)
		}
		require.NoError(w, w.DB.Callback().Create().Before("gorm:create").Register("test:arrived", func(*gorm.DB) { close(arrived) }))
		assert.Error(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			require.NoError(w, world.Increment(tx))
			victim := world.Start(func() error { return tx.Exec("UPDATE counters SET total = 7 WHERE id = 2").Error })
			w.Await("the victim's wait", func() bool {
				var waiting int
				err := w.Rival.Raw("SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE db = DATABASE() AND info LIKE 'UPDATE counters SET total = 7%'").Scan(&waiting).Error
				return err == nil && waiting == 1
			})
			behind := world.Start(func() error { return tx.Create(&world.Counter{ID: 99}).Error })
			<-arrived
			require.NoError(w, heavy.Exec("UPDATE counters SET total = 1 WHERE id = 1").Error)
			return errors.Join(<-victim, <-behind)
		}))
		require.NoError(w, heavy.Rollback().Error)
		assert.ErrorIs(w, w.Rival.Take(&world.Counter{}, 99).Error, gorm.ErrRecordNotFound)
	}, testdb.MySQL)
}

func TestNameGrantedAsItsTransactionEndsIsFreed(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipWithTable("frees its rows with the transaction")
		var armed atomic.Bool
		granted, ended := make(chan struct{}), make(chan struct{})
		db := w.Configured(&gorm.Config{Logger: world.AfterStatement("GET_LOCK", func() {
			if armed.Swap(false) {
				close(granted)
				<-ended
			}
		})})
		var late <-chan error
		assert.NoError(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
			armed.Store(true)
			late = world.Start(func() error { return applock.Acquire(tx, []string{"b"}) })
			<-granted
			return nil
		}))
		close(ended)
		assert.NoError(w, <-late)
		w.AwaitFree("b")
	}, testdb.MySQL)
}
