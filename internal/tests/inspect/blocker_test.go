package inspect_test

import (
	"context"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// heldByNextLine is the pattern of a timeout whose holder locked on the line after this call.
func heldByNextLine() string {
	_, _, line, _ := runtime.Caller(1)
	return fmt.Sprintf(`held in this process for \d\S*s by .*blocker_test\.go:%d \(`, line+1)
}

type blockingRow struct {
	ID int `gorm:"primaryKey;autoIncrement:false"`
}

func (blockingRow) AppLocks() []applock.Template { return []applock.Template{{Name: "a"}} }

func TestTimeoutNamesAHolderInThisProcess(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		refused := func() string {
			err := applock.WithAppLock(w.DB, "a", w.MustNotRun, applock.Timeout(world.Brief))
			require.ErrorIs(w, err, applock.ErrTimeout)
			return err.Error()
		}
		want := heldByNextLine()
		require.NoError(w, applock.Wrap(w.DB).WithAppLock("a", func(*gorm.DB) error {
			assert.Regexp(w, want, refused())
			return nil
		}))

		tx := w.Begin(w.DB)
		want = heldByNextLine()
		require.NoError(w, tx.Scopes(applock.Lock("a")).Save(&world.Counter{ID: 1, Total: 1}).Error)
		assert.Regexp(w, want, refused())
		require.NoError(w, tx.Commit().Error)

		require.NoError(w, w.DB.AutoMigrate(&blockingRow{}))
		tx = w.Begin(w.DB)
		want = heldByNextLine()
		require.NoError(w, gorm.G[blockingRow](tx).CreateInBatches(w.Context(), &[]blockingRow{{1}, {2}}, 1))
		assert.Regexp(w, want, refused())
		require.NoError(w, tx.Commit().Error)

		if w.Engine != testdb.SQLite {
			want = heldByNextLine()
			require.NoError(w, applock.WithSessionLock(w.DB, "a", func(context.Context) error {
				assert.Regexp(w, want, refused())
				return nil
			}))
		}
		w.Hold(w.Rival, "a")
		assert.NotContains(w, refused(), "this process")
	})
}

func TestTimeoutDoesNotBlameItsOwnTransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.NeedsSharedModes()
		w.Hold(w.Rival, "a", applock.Shared)
		tx := w.Begin(w.DB)
		require.NoError(w, applock.Acquire(tx, []string{"a"}, applock.Shared))
		err := applock.Acquire(tx, []string{"a"}, world.NoWait)
		require.ErrorIs(w, err, applock.ErrTimeout)
		assert.NotContains(w, err.Error(), "this process")
	})
}
