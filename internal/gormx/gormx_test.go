package gormx_test

import (
	"database/sql"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

// The workarounds rely on these behaviours of GORM and database/sql.
func TestTransactionIsFoundUnderStackedWrappersUntilItEnds(t *testing.T) {
	prepared := &gorm.Session{PrepareStmt: true}
	db := testdb.New(t, testdb.SQLite).Open(t).Session(prepared)
	tx := db.Begin().Session(prepared).Session(prepared)
	pool, cache := gormx.Unwrap(tx.Statement.ConnPool)
	require.IsType(t, &sql.Tx{}, pool)
	assert.NotNil(t, cache)
	want, err := db.DB()
	require.NoError(t, err)
	assert.Same(t, want, gormx.SQLDB(db.Config, pool))

	assert.NoError(t, gormx.CheckTx(pool.(*sql.Tx)))
	require.NoError(t, tx.Commit().Error)
	assert.ErrorIs(t, gormx.CheckTx(pool.(*sql.Tx)), sql.ErrTxDone)
}
