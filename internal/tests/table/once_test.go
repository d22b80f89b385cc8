package table_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
	"github.com/gorm-applock/applock/once"
)

func TestTickRunsOnceOnSQLite(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		require.NoError(w, once.Migrate(w.DB))
		tick := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
		rival := func() error {
			_, err := once.Tick(w.Rival, "report", tick, func(context.Context) error { return w.MustNotRun(nil) })
			return err
		}
		var waiter <-chan error
		ran, err := once.Tick(w.DB, "report", tick, func(context.Context) error {
			waiter = world.Start(rival)
			w.AwaitWaiters(w.Rival, applock.Name("cron", "report"), 1)
			return nil
		})
		require.True(w, ran && err == nil, err)
		assert.NoError(w, <-waiter)
		assert.NoError(w, rival(), "one that comes late")

		ran, err = once.Tick(w.Rival, "report", tick.Add(time.Hour), world.Idle)
		assert.True(w, ran && err == nil, err)
	}, testdb.SQLite)
}
