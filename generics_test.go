package applock_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func TestGenericsKeepALockFromTheHandlesClauses(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&note{}))
		ctx, locked := w.Context(), w.db.Clauses(applock.Lock("a", noWait)).Session(&gorm.Session{})
		notes := gorm.G[note](locked.Session(&gorm.Session{SkipHooks: true}))
		writes := []func() error{
			func() error { return notes.Create(ctx, &note{ID: 1}) },
			func() error { return notes.CreateInBatches(ctx, &[]note{{ID: 2}, {ID: 3}}, 1) },
			func() error { _, err := notes.Where("id = 1").Updates(ctx, note{Text: "new"}); return err },
			func() error { _, err := notes.Where("id = 2").Delete(ctx); return err },
			func() error { return notes.Exec(ctx, "DELETE FROM notes WHERE id = 3") },
			func() error { return gorm.G[note](locked, applock.Lock("b", noWait)).Create(ctx, &note{ID: 4}) },
		}
		release := w.hold(w.rival, "a")
		for i, write := range writes {
			assert.ErrorIs(w, write(), applock.ErrTimeout, i)
		}
		release()
		for i, write := range writes {
			assert.NoError(w, write(), i)
		}
		assert.Equal(w, []note{{1, "new"}, {4, ""}}, w.notes())

		_, err := notes.First(ctx)
		assert.ErrorIs(w, err, applock.ErrNoTransaction)
	})
}

func TestLockInClausesReachesNoOtherStatement(t *testing.T) {
	each(t, func(w *world) {
		events := &recorder{}
		db := w.pool(applock.Observe(events))
		require.NoError(w, db.Migrator().CreateTable(&note{}))
		locked := db.Clauses(applock.Lock("a"))
		require.NoError(w, locked.Session(&gorm.Session{NewDB: true}).Create(&note{ID: 1}).Error)
		require.NoError(w, gorm.G[note](db).Create(w.Context(), &note{ID: 2}))
		assert.Empty(w, events.of(applock.EventWait))

		ctx := withHook(w.Context(), func(_ string, tx *gorm.DB) error {
			_, err := gorm.G[note](tx).Find(w.Context())
			return err
		})
		require.NoError(w, gorm.G[note](locked).Create(ctx, &note{ID: 3}))
		assert.Len(w, events.of(applock.EventWait), 1)
	})
}
