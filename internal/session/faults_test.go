package session_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

type counter struct {
	ID    int `gorm:"primaryKey;autoIncrement:false"`
	Total int
}

// Holders cut their lock's connection, and write on as if nothing had happened, while other
// requests on that connection give up at random moments.
func TestFencedWritesSurviveCutsAndCancellations(t *testing.T) {
	each(t, func(w *world) {
		const names, rounds = 2, 15
		require.NoError(w, w.rival.Migrator().CreateTable(&counter{}))
		require.NoError(w, w.rival.Create([]counter{{ID: 1}, {ID: 2}}).Error)
		var all sync.WaitGroup
		var committed [names + 1]atomic.Int64
		for _, size := range []int{2, 4, 0} {
			behind, proxy := w.Proxied(w)
			db := w.use(behind.Open(w))
			w.pool(db).SetMaxOpenConns(size)
			sometimesCut := func() {
				if rand.N(12) == 0 {
					proxy.Cut()
				}
			}
			increment := func(ctx context.Context, id int) error {
				sometimesCut()
				return w.rival.WithContext(context.WithoutCancel(ctx)).Transaction(func(tx *gorm.DB) error {
					var c counter
					if err := applock.Fence(tx); err != nil {
						return err
					} else if err := tx.Take(&c, id).Error; err != nil {
						return err
					}
					sometimesCut()
					time.Sleep(rand.N(20 * time.Millisecond)) // room for a successor that does not wait
					return tx.Model(&c).Update("total", c.Total+1).Error
				})
			}
			for id := 1; id <= names; id++ {
				name := applock.Name("counter", id)
				all.Go(func() {
					for done := 0; done < rounds && !w.Failed(); {
						_ = applock.WithSessionLock(db, name, func(ctx context.Context) error {
							if err := increment(ctx, id); err != nil {
								assert.ErrorIs(w, err, applock.ErrLockLost)
							} else {
								committed[id].Add(1)
							}
							done++
							return nil
						})
					}
				})
				all.Go(func() {
					for range rounds {
						ctx, cancel := context.WithTimeout(w.Context(), rand.N(20*time.Millisecond))
						_ = applock.WithSessionLock(db.WithContext(ctx), name+":other", idle, applock.Slots(id))
						cancel()
					}
				})
			}
		}
		all.Wait()
		for id := 1; id <= names; id++ {
			var c counter
			require.NoError(w, w.rival.Take(&c, id).Error)
			assert.Positive(w, c.Total)
			assert.EqualValues(w, committed[id].Load(), c.Total)
			for _, suffix := range []string{"", ":%fence", ":other", ":other:%slot2"} {
				assert.NoError(w, applock.WithAppLock(w.rival, applock.Name("counter", id)+suffix, nothing), "nothing is left locked")
			}
		}
	}, servers...)
}
