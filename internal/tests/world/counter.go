package world

import (
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
)

// Counter is a row that is read, then written, so that a missing lock loses updates.
type Counter struct {
	ID    int `gorm:"primaryKey;autoIncrement:false"`
	Total int
}

// CreateCounter creates the Counter with ID 1.
func (w *World) CreateCounter() {
	require.NoError(w, w.Rival.Migrator().CreateTable(&Counter{}))
	require.NoError(w, w.Rival.Create(&Counter{ID: 1}).Error)
}

// Increment reads the counter, and writes it back one higher.
func Increment(tx *gorm.DB) error {
	var c Counter
	if err := tx.Take(&c, 1).Error; err != nil {
		return err
	}
	return tx.Model(&c).Update("total", c.Total+1).Error
}

// Total is the counter's committed value.
func (w *World) Total() int {
	var c Counter
	require.NoError(w, w.Rival.Take(&c, 1).Error)
	return c.Total
}
