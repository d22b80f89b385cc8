package applock_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

func TestGoroutinesShareALockedTransaction(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		require.NoError(w, outbox.Migrate(w.rival))
		require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			inParallel(4, func(int) {
				for _, name := range numbered(25) {
					assert.NoError(w, applock.Acquire(tx, []string{name}))
					assert.NoError(w, outbox.Add(tx, outbox.Message{Topic: "t"}))
					if w.Engine == testdb.MySQL { // which has the next statement ask for the transaction's state
						assert.ErrorContains(w, tx.Exec("INSERT INTO counters VALUES (1, 0)").Error, "Duplicate")
					}
				}
			})
			return nil
		}))
		assert.EqualValues(w, 100, w.rowsIn("applock_outbox"))
		assert.NoError(w, applock.WithAppLocks(w.rival, numbered(25), nothing, noWait), "each name was taken once, and released")
	})
}

func TestStatementBehindADeadlocksVictimIsNotSent(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		require.NoError(w, w.rival.Create(&counter{ID: 2}).Error)
		heavy, arrived := w.begin(w.rival), make(chan struct{})
		for range 20 { // InnoDB rolls back the lighter transaction
			require.NoError(w, heavy.Exec("UPDATE counters SET total = total + 1 WHERE id = 2").Error)
		}
		require.NoError(w, w.db.Callback().Create().Before("gorm:create").Register("test:arrived", func(*gorm.DB) { close(arrived) }))
		assert.Error(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			require.NoError(w, increment(tx))
			victim := start(func() error { return tx.Exec("UPDATE counters SET total = 7 WHERE id = 2").Error })
			w.await("the victim's wait", func() bool {
				var waiting int
				err := w.rival.Raw("SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE db = DATABASE() AND info LIKE 'UPDATE counters SET total = 7%'").Scan(&waiting).Error
				return err == nil && waiting == 1
			})
			behind := start(func() error { return tx.Create(&counter{ID: 99}).Error })
			<-arrived
			require.NoError(w, heavy.Exec("UPDATE counters SET total = 1 WHERE id = 1").Error)
			return errors.Join(<-victim, <-behind)
		}))
		require.NoError(w, heavy.Rollback().Error)
		assert.ErrorIs(w, w.rival.Take(&counter{}, 99).Error, gorm.ErrRecordNotFound)
	}, testdb.MySQL)
}
