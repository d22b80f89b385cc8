package transaction_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// The server would answer the caller's COMMIT with success, though it has undone what fn wrote.
func TestCallInACallersTransactionReportsARollbackThatFnIgnored(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		provoke := serverRollbacks(w)["Exec"]
		for _, db := range []*gorm.DB{w.DB, w.Configured(&gorm.Config{DisableNestedTransaction: true})} {
			tx := w.Begin(db)
			assert.Error(w, applock.WithAppLock(tx, "a", func(tx *gorm.DB) error {
				require.NoError(w, tx.Create(&world.Counter{ID: 99}).Error)
				require.Error(w, provoke(tx))
				return nil
			}))
			assert.Error(w, tx.Commit().Error)
			assert.ErrorIs(w, w.Rival.Take(&world.Counter{}, 99).Error, gorm.ErrRecordNotFound)
			w.AwaitFree("a")
		}
	}, testdb.SQLite, testdb.MySQL)
}
