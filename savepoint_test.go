package applock_test

import (
	"cmp"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestNestedCallsReleaseTheirSavepoints(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			for i := range 200 {
				result := []error{nil, errBoom}[i%2]
				require.Equal(w, result, applock.WithAppLock(tx, "a", func(tx *gorm.DB) error { return cmp.Or(increment(tx), result) }))
			}
			var open int
			require.NoError(w, tx.Raw("SELECT count(*) FROM pg_locks WHERE locktype = 'transactionid' AND pid = pg_backend_pid()").Scan(&open).Error)
			assert.Equal(w, 1, open)
			return nil
		}))
		assert.Equal(w, 100, w.total())
	}, testdb.Postgres)
}

func TestNestedCallsOfTwoGoroutinesMayEndInAnyOrder(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			var second <-chan error
			inside, firstEnded := make(chan struct{}), make(chan struct{})
			first := applock.WithAppLock(tx, "b", func(*gorm.DB) error {
				second = start(func() error {
					return applock.WithAppLock(tx, "c", func(*gorm.DB) error {
						close(inside)
						<-firstEnded
						return nil
					})
				})
				<-inside
				return nil
			})
			close(firstEnded)
			return errors.Join(first, <-second)
		}))
	})
}

func TestNestedCallThatIgnoresAnErrorFailsAlone(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			assert.Error(w, applock.WithAppLock(tx, "b", func(tx *gorm.DB) error {
				tx.Exec("SELECT 1 / 0")
				return nil
			}))
			return increment(tx)
		}))
		assert.Equal(w, 1, w.total())
	}, testdb.Postgres)
}
