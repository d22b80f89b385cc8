package core_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestGenericsKeepALockFromTheHandlesClauses(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&world.Note{}))
		ctx, locked := w.Context(), w.DB.Clauses(applock.Lock("a", world.NoWait)).Session(&gorm.Session{})
		notes := gorm.G[world.Note](locked.Session(&gorm.Session{SkipHooks: true}))
		writes := []func() error{
			func() error { return notes.Create(ctx, &world.Note{ID: 1}) },
			func() error { return notes.CreateInBatches(ctx, &[]world.Note{{ID: 2}, {ID: 3}}, 1) },
			func() error { _, err := notes.Where("id = 1").Updates(ctx, world.Note{Text: "new"}); return err },
			func() error { _, err := notes.Where("id = 2").Delete(ctx); return err },
			func() error { return notes.Exec(ctx, "DELETE FROM notes WHERE id = 3") },
			func() error {
				return gorm.G[world.Note](locked, applock.Lock("b", world.NoWait)).Create(ctx, &world.Note{ID: 4})
			},
		}
		release := w.Hold(w.Rival, "a")
		for i, write := range writes {
			assert.ErrorIs(w, write(), applock.ErrTimeout, i)
		}
		release()
		for i, write := range writes {
			assert.NoError(w, write(), i)
		}
		assert.Equal(w, []world.Note{{ID: 1, Text: "new"}, {ID: 4, Text: ""}}, storedNotes(w))

		_, err := notes.First(ctx)
		assert.ErrorIs(w, err, applock.ErrNoTransaction)
	})
}

func TestLockInClausesReachesNoOtherStatement(t *testing.T) {
	world.Each(t, func(w *world.World) {
		events := &world.Recorder{}
		db := w.Pool(applock.Observe(events))
		require.NoError(w, db.Migrator().CreateTable(&world.Note{}))
		locked := db.Clauses(applock.Lock("a"))
		require.NoError(w, locked.Session(&gorm.Session{NewDB: true}).Create(&world.Note{ID: 1}).Error)
		require.NoError(w, gorm.G[world.Note](db).Create(w.Context(), &world.Note{ID: 2}))
		assert.Empty(w, events.Of(applock.EventWait))

		ctx := world.WithHook(w.Context(), func(_ string, tx *gorm.DB) error {
			_, err := gorm.G[world.Note](tx).Find(w.Context())
			return err
		})
		require.NoError(w, gorm.G[world.Note](locked).Create(ctx, &world.Note{ID: 3}))
		assert.Len(w, events.Of(applock.EventWait), 1)
	})
}
