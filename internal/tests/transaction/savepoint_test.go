package transaction_test

import (
	"cmp"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestNestedCallsReleaseTheirSavepoints(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			for i := range 200 {
				result := []error{nil, world.ErrBoom}[i%2]
				require.Equal(w, result, applock.WithAppLock(tx, "a", func(tx *gorm.DB) error { return cmp.Or(world.Increment(tx), result) }))
			}
			var open int
			require.NoError(w, tx.Raw("SELECT count(*) FROM pg_locks WHERE locktype = 'transactionid' AND pid = pg_backend_pid()").Scan(&open).Error)
			assert.Equal(w, 1, open)
			return nil
		}))
		assert.Equal(w, 100, w.Total())
	}, testdb.Postgres)
}

func TestNestedCallsOfTwoGoroutinesMayEndInAnyOrder(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			var second <-chan error
			inside, firstEnded := make(chan struct{}), make(chan struct{})
			first := applock.WithAppLock(tx, "b", func(*gorm.DB) error {
				second = world.Start(func() error {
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
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			assert.Error(w, applock.WithAppLock(tx, "b", func(tx *gorm.DB) error {
				tx.Exec("SELECT 1 / 0")
				return nil
			}))
			return world.Increment(tx)
		}))
		assert.Equal(w, 1, w.Total())
	}, testdb.Postgres)
}
