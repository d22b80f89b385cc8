package gormx_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestDatabaseSQLStillTellsAContextWhenRowsAreClosed(t *testing.T) {
	pool, err := testdb.New(t, testdb.SQLite).Open(t).DB()
	require.NoError(t, err)
	for _, parent := range []context.Context{context.Background(), t.Context()} {
		var open atomic.Int64
		ctx := gormx.WatchRows(parent, func(change int) { open.Add(int64(change)) })
		row := pool.QueryRowContext(ctx, "SELECT 1")
		require.Positive(t, open.Load(), "sql.Rows no longer derives a context from its query's")
		require.NoError(t, row.Scan(new(int)))
		assert.Zero(t, open.Load())
	}
}

func TestGORMsStackStillShowsWhoStartedAStatement(t *testing.T) {
	type row struct{ ID int }
	db := testdb.New(t, testdb.SQLite).Open(t)
	require.NoError(t, db.AutoMigrate(&row{}))
	var seen [2]bool
	require.NoError(t, db.Callback().Create().Register("test", func(*gorm.DB) { seen = [2]bool{gormx.StartedByGenerics(), gormx.BeginsBatches()} }))
	require.NoError(t, db.Create(&row{}).Error)
	assert.Equal(t, [2]bool{false, false}, seen)
	require.NoError(t, gorm.G[row](db).Create(t.Context(), &row{}))
	assert.Equal(t, [2]bool{true, false}, seen, "gorm.G is no longer in generics.go")
	require.NoError(t, db.CreateInBatches([]row{{}, {}}, 1).Error)
	assert.Equal(t, [2]bool{false, true}, seen, "CreateInBatches has another name")
}
