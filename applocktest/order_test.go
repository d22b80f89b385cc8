package applocktest_test

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applocktest"
	"github.com/gorm-applock/applock/internal/testdb"
)

type cart struct{ ID, Total int }

func (cart) AppLocks() []applock.Template { return []applock.Template{{Name: "cart:{ID}"}} }

func emptyCarts(db *gorm.DB, first, second int) error {
	return db.Transaction(func(tx *gorm.DB) error {
		return cmp.Or(tx.Delete(&cart{ID: first}).Error, tx.Delete(&cart{ID: second}).Error)
	})
}

func TestFailOnOrderPassesCodeInOrder(t *testing.T) {
	db := testdb.New(t, testdb.SQLite).Open(t)
	if err := db.Use(applock.New(applock.ReportOnly(), applocktest.FailOnOrder(t))); err != nil {
		t.Fatal(err)
	}
	require.NoError(t, db.AutoMigrate(&cart{}))
	assert.NoError(t, emptyCarts(db, 1, 2))
}

func TestFailOnOrderFailsOnceForALine(t *testing.T) {
	for _, opts := range [][]applock.Option{nil, {applock.ReportOnly()}} {
		db, s := testdb.New(t, testdb.SQLite).Open(t), &spy{TB: t}
		require.NoError(t, db.Use(applock.New(append(opts, applocktest.FailOnOrder(s))...)))
		require.NoError(t, db.AutoMigrate(&cart{}))
		require.NoError(t, cmp.Or(emptyCarts(db, 2, 1), emptyCarts(db, 4, 3)))
		require.Len(t, s.failures, 1)
		assert.Regexp(t, `order_test.go:\d+.*"cart:1".*"cart:2".*WithAppLocks`, s.take())

		s.cleanup()
		require.NoError(t, db.Transaction(func(tx *gorm.DB) error { return cmp.Or(tx.Delete(&cart{ID: 2}).Error, tx.Delete(&cart{ID: 1}).Error) }))
		assert.Empty(t, s.failures, "the test has ended")
	}
}
