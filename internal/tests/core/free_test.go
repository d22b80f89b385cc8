package core_test

import (
	"sync"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func (conformance) FreeLocksAreTakenInTheCallersOrder(w *world.World) {
	all := []string{"e", "b", "e", "d", "a", "c"}
	assert.Equal(w, []string{"e", "b", "d"}, w.Takes(w.DB, all, all, 3))
	assert.Equal(w, []string{"e", "b", "d", "a", "c"}, w.Takes(w.DB, all, all, 99))
	assert.Empty(w, w.Takes(w.DB, nil, nil, 1))
	w.Hold(w.Rival, "e")
	assert.Empty(w, w.Takes(w.DB, nil, []string{"e"}, 1))

	w.NeedsDistinctNames()
	w.Hold(w.DB, "d")
	free := []string{"a", "b", "c"}
	assert.Equal(w, []string{"b", "a"}, w.Takes(w.DB, free, all, 2))
	for _, name := range free {
		assert.False(w, w.Busy(name))
	}
}

func (conformance) FreeLocksAmongAThousand(w *world.World) {
	w.NeedsQuickRefusals()
	w.NeedsDistinctNames()
	names := world.Numbered(1000)
	require.NoError(w, applock.WithAppLocks(w.Rival, names[:997], func(*gorm.DB) error {
		assert.Equal(w, names[997:999], w.Takes(w.DB, names[997:], names, 2))
		return nil
	}))
}

func (conformance) FreeLocksInACallersTransaction(w *world.World) {
	w.NeedsDistinctNames()
	w.Hold(w.Rival, "b")
	require.NoError(w, applock.WithAppLock(w.DB, "z", func(tx *gorm.DB) error {
		assert.Empty(w, w.Takes(tx, nil, []string{"b"}, 1))
		assert.Equal(w, []string{"z", "a"}, w.Takes(tx, []string{"a", "c"}, []string{"b", "z", "a", "c"}, 2))
		return nil
	}, applock.StrictOrder()))
	assert.False(w, w.Busy("a"))
	assert.False(w, w.Busy("z"))
}

func (conformance) FreeLocksInSharedMode(w *world.World) {
	w.NeedsSharedModes()
	w.Hold(w.Rival, "a")
	w.Hold(w.Rival, "b", applock.Shared)
	assert.Equal(w, []string{"b"}, w.Takes(w.DB, nil, []string{"a", "b", "c"}, 1, applock.Shared))
}

func (conformance) WorkersClaimDifferentItems(w *world.World) {
	w.NeedsDistinctNames()
	const workers = 4
	var claimed sync.Map
	var together sync.WaitGroup
	together.Add(workers)
	world.InParallel(workers, func(int) {
		arrive := sync.OnceFunc(together.Done)
		defer arrive()
		ran, err := applock.WithFreeLocks(w.Pool(), world.Numbered(2*workers), 2, func(_ *gorm.DB, taken []string) error {
			assert.Len(w, taken, 2)
			for _, name := range taken {
				_, twice := claimed.LoadOrStore(name, true)
				assert.False(w, twice, name)
			}
			arrive()
			together.Wait()
			return nil
		})
		assert.NoError(w, err)
		assert.True(w, ran)
	})
}
