package applock_test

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
	each(t, func(w *world) {
		w.createCounter()
		refused := func() string {
			err := applock.WithAppLock(w.db, "a", w.mustNotRun, applock.Timeout(brief))
			require.ErrorIs(w, err, applock.ErrTimeout)
			return err.Error()
		}
		want := heldByNextLine()
		require.NoError(w, applock.Wrap(w.db).WithAppLock("a", func(*gorm.DB) error {
			assert.Regexp(w, want, refused())
			return nil
		}))

		tx := w.begin(w.db)
		want = heldByNextLine()
		require.NoError(w, tx.Scopes(applock.Lock("a")).Save(&counter{ID: 1, Total: 1}).Error)
		assert.Regexp(w, want, refused())
		require.NoError(w, tx.Commit().Error)

		require.NoError(w, w.db.AutoMigrate(&blockingRow{}))
		tx = w.begin(w.db)
		want = heldByNextLine()
		require.NoError(w, gorm.G[blockingRow](tx).CreateInBatches(w.Context(), &[]blockingRow{{1}, {2}}, 1))
		assert.Regexp(w, want, refused())
		require.NoError(w, tx.Commit().Error)

		if w.Engine != testdb.SQLite {
			want = heldByNextLine()
			require.NoError(w, applock.WithSessionLock(w.db, "a", func(context.Context) error {
				assert.Regexp(w, want, refused())
				return nil
			}))
		}
		w.hold(w.rival, "a")
		assert.NotContains(w, refused(), "this process")
	})
}

func TestTimeoutDoesNotBlameItsOwnTransaction(t *testing.T) {
	each(t, func(w *world) {
		w.needsSharedModes()
		w.hold(w.rival, "a", applock.Shared)
		tx := w.begin(w.db)
		require.NoError(w, applock.Acquire(tx, []string{"a"}, applock.Shared))
		err := applock.Acquire(tx, []string{"a"}, noWait)
		require.ErrorIs(w, err, applock.ErrTimeout)
		assert.NotContains(w, err.Error(), "this process")
	})
}
