package model_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// club's key is in the names of its dues alone.
type club struct {
	ID, Region int
	Code       string `gorm:"size:20"`
	Dues       []due  `gorm:"constraint:-"`
}

func (club) AppLocks() []applock.Template { return []applock.Template{{Name: "region:{Region}"}} }

type due struct {
	ID     int `gorm:"primaryKey;autoIncrement:false"`
	ClubID int
}

func (due) AppLocks() []applock.Template { return []applock.Template{{Name: "club:{ClubID}"}} }

func TestKeyOfARowThatACreateMeetsIsNotFree(t *testing.T) {
	conflicts := map[string]clause.OnConflict{
		"do nothing":         {DoNothing: true},
		"update":             {Columns: []clause.Column{{Name: "code"}}, DoUpdates: clause.AssignmentColumns([]string{"region"})},
		"on the primary key": {Columns: byID, DoUpdates: clause.AssignmentColumns([]string{"region"})},
	}
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.Rival.Migrator().CreateTable(&club{}, &due{}))
		require.NoError(w, w.Rival.Exec("CREATE UNIQUE INDEX club_codes ON clubs (code)").Error)
		require.NoError(w, w.Rival.Create(&club{Region: 1, Code: "a"}).Error)
		for name, conflict := range conflicts {
			db, events := recordedPool(w)
			tx := w.Begin(db)
			if tx.Clauses(conflict).Create(&club{Region: 1, Code: "a"}).Error == nil { // only MySQL goes by every key
				wroteRows(w, 1, tx.Create(&due{ID: 1, ClubID: 1}))
				assert.Contains(w, events.Granted(), "club:1", name)
			}
			require.NoError(w, tx.Rollback().Error)
		}
	}, uniqueKeyUpserters...)
}

// GORM saves an association with ON CONFLICT.
func TestKeysGeneratedForAssociationsCostNoLock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no MERGE")
		require.NoError(w, w.Rival.Migrator().CreateTable(&world.Invoice{}, &world.Payment{}, &club{}, &due{}))
		db, events := recordedPool(w)
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
			wroteRows(w, 1, tx.Create(&world.Payment{ID: 1, Invoice: &world.Invoice{Status: "new"}}))
			wroteRows(w, 1, tx.Save([]club{{Region: 1, Dues: []due{{ID: 1}}}}))
			return nil
		}))
		assert.Equal(w, []string{"region:1"}, events.Granted())
	})
}
