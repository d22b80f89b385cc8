package applock_test

import (
	"slices"
	"sync"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// takes returns what WithFreeLocks takes, and checks that exactly those of the free ones are locked.
func (w *world) takes(db *gorm.DB, free, candidates []string, limit int, opts ...applock.Option) (names []string) {
	w.Helper()
	ran, err := applock.Wrap(db).WithFreeLocks(candidates, limit, func(tx *gorm.DB, taken []string) error {
		names = taken
		for _, name := range free {
			assert.Equal(w, slices.Contains(taken, name), w.held(tx, name) != applock.NoLock, name)
			assert.Equal(w, slices.Contains(taken, name) || w.Engine == testdb.SQLite, w.busy(name), name)
		}
		return nil
	}, opts...)
	require.NoError(w, err)
	assert.Equal(w, len(names) > 0, ran)
	return names
}

func (conformance) FreeLocksAreTakenInTheCallersOrder(w *world) {
	all := []string{"e", "b", "e", "d", "a", "c"}
	assert.Equal(w, []string{"e", "b", "d"}, w.takes(w.db, all, all, 3))
	assert.Equal(w, []string{"e", "b", "d", "a", "c"}, w.takes(w.db, all, all, 99))
	assert.Empty(w, w.takes(w.db, nil, nil, 1))
	w.hold(w.rival, "e")
	assert.Empty(w, w.takes(w.db, nil, []string{"e"}, 1))

	w.needsDistinctNames()
	w.hold(w.db, "d")
	free := []string{"a", "b", "c"}
	assert.Equal(w, []string{"b", "a"}, w.takes(w.db, free, all, 2))
	for _, name := range free {
		assert.False(w, w.busy(name))
	}
}

func (conformance) FreeLocksAmongAThousand(w *world) {
	w.needsDistinctNames()
	names := numbered(1000)
	require.NoError(w, applock.WithAppLocks(w.rival, names[:997], func(*gorm.DB) error {
		assert.Equal(w, names[997:999], w.takes(w.db, names[997:], names, 2))
		return nil
	}))
}

func (conformance) FreeLocksInACallersTransaction(w *world) {
	w.needsDistinctNames()
	w.hold(w.rival, "b")
	require.NoError(w, applock.WithAppLock(w.db, "z", func(tx *gorm.DB) error {
		assert.Empty(w, w.takes(tx, nil, []string{"b"}, 1))
		assert.Equal(w, []string{"z", "a"}, w.takes(tx, []string{"a", "c"}, []string{"b", "z", "a", "c"}, 2))
		return nil
	}, applock.StrictOrder()))
	assert.False(w, w.busy("a"))
	assert.False(w, w.busy("z"))
}

func (conformance) FreeLocksInSharedMode(w *world) {
	w.needsSharedModes()
	w.hold(w.rival, "a")
	w.hold(w.rival, "b", applock.Shared)
	assert.Equal(w, []string{"b"}, w.takes(w.db, nil, []string{"a", "b", "c"}, 1, applock.Shared))
}

func (conformance) WorkersClaimDifferentItems(w *world) {
	w.needsDistinctNames()
	const workers = 4
	var claimed sync.Map
	var together sync.WaitGroup
	together.Add(workers)
	inParallel(workers, func(int) {
		arrive := sync.OnceFunc(together.Done)
		defer arrive()
		ran, err := applock.WithFreeLocks(w.pool(), numbered(2*workers), 2, func(_ *gorm.DB, taken []string) error {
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
