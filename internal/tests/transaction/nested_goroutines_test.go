package transaction_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestNestedFailureDoesNotSilentlyUndoAnotherGoroutinesCall(t *testing.T) {
	for name, nest := range map[string]func(*gorm.DB, func(*gorm.DB) error) error{
		"WithAppLock": func(tx *gorm.DB, fn func(*gorm.DB) error) error { return applock.WithAppLock(tx, "b", fn) },
		"Transaction": func(tx *gorm.DB, fn func(*gorm.DB) error) error { return tx.Transaction(fn) },
	} {
		t.Run(name, func(t *testing.T) {
			world.Each(t, func(w *world.World) {
				w.CreateCounter()
				err := applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
					_ = nest(tx, func(*gorm.DB) error {
						require.NoError(w, <-world.Start(func() error { return applock.WithAppLock(tx, "c", world.Increment) }))
						return world.ErrBoom
					})
					return nil
				})
				require.ErrorContains(w, err, "another goroutine")
				assert.Zero(w, w.Total())
			})
		})
	}
}

// On PostgreSQL the rollback to the savepoint frees the other goroutine's name.
func TestCallThatRunsDuringAnotherGoroutinesNestedFailureFails(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		err := applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			var second <-chan error
			inside, resume := make(chan struct{}), make(chan struct{})
			_ = applock.WithAppLock(tx, "b", func(*gorm.DB) error {
				second = world.Start(func() error {
					return applock.WithAppLock(tx, "c", func(tx *gorm.DB) error {
						close(inside)
						<-resume
						return world.Increment(tx)
					})
				})
				<-inside
				return world.ErrBoom
			})
			close(resume)
			require.Error(w, <-second)
			return nil
		})
		require.ErrorContains(w, err, "another goroutine")
		assert.Zero(w, w.Total())
	})
}

func TestNestedFailureUndoesOnlyItsOwnGoroutinesWrites(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			require.ErrorIs(w, applock.WithAppLock(tx, "b", func(tx *gorm.DB) error {
				require.NoError(w, <-world.Start(func() error { return world.Increment(tx) }))
				return world.ErrBoom
			}), world.ErrBoom)
			return world.Increment(tx)
		}))
		assert.Equal(w, 1, w.Total())
	})
}
