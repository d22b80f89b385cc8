package transaction_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// The transaction may hold the name or not, so it must end in a rollback that its caller can be sure of.
func TestUnansweredRequestRollsBackTheTransactionThatItJoined(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		w.Hold(w.Rival, "b")
		err := applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			require.NoError(w, world.Increment(tx))
			ctx, cancel := context.WithCancel(w.Context())
			defer cancel()
			request := world.Start(func() error { return applock.Acquire(tx.WithContext(ctx), []string{"b"}) })
			w.AwaitServerWaiters(1)
			cancel()
			assert.ErrorIs(w, <-request, applock.ErrCanceled)
			return nil
		})
		assert.ErrorIs(w, err, applock.ErrCanceled)
		assert.NotErrorIs(w, err, applock.ErrCommitUnknown)
		assert.Zero(w, w.Total())
	}, testdb.Postgres, testdb.MySQL)
}
