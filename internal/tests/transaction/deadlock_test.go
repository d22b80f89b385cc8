package transaction_test

import (
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// MariaDB fails only the victim's GET_LOCK, and would commit what it wrote before.
func TestDeadlockVictimThatIgnoresTheErrorDoesNotCommit(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&world.Note{}))
		var second, calls [2]error
		var holding sync.WaitGroup
		holding.Add(2)
		world.InParallel(2, func(i int) {
			calls[i] = applock.WithAppLock([]*gorm.DB{w.DB, w.Rival}[i], "ab"[i:i+1], func(tx *gorm.DB) error {
				assert.NoError(w, tx.Create(&world.Note{ID: 1 + i}).Error)
				holding.Done()
				holding.Wait()
				second[i] = applock.Acquire(tx, []string{"ba"[i : i+1]})
				return nil
			})
		})
		require.NotEqual(w, [2]error{}, second, "there is a victim")
		var stored []int
		require.NoError(w, w.Rival.Model(&world.Note{}).Pluck("id", &stored).Error)
		for i, err := range second {
			assert.Equal(w, err == nil, slices.Contains(stored, 1+i))
			if err == nil {
				assert.NoError(w, calls[i])
			} else {
				assert.ErrorIs(w, calls[i], applock.ErrDeadlock)
			}
		}
	}, world.Servers...)
}
