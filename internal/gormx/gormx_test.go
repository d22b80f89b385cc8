package gormx_test

import (
	"database/sql"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/mysql"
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

func TestRequireOpenAsksTheServerAlsoFromSeveralGoroutines(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		pools := []*gorm.DB{d.Open(t)}
		if d.Engine == testdb.MySQL { // without a version, MariaDB gets MySQL's probe
			pools = append(pools, d.Open(t))
			pools[1].Dialector.(*mysql.Dialector).ServerVersion = ""
		}
		for _, db := range pools {
			tx := db.Begin()
			var probes sync.WaitGroup
			for range 16 {
				probes.Go(func() { assert.NoError(t, gormx.RequireOpen(tx)) })
			}
			probes.Wait()
			require.NoError(t, tx.Exec("ROLLBACK").Error)
			assert.ErrorIs(t, gormx.RequireOpen(tx), gormx.ErrEndedByServer)
			assert.ErrorIs(t, tx.Commit().Error, sql.ErrTxDone)
		}
	}, testdb.SQLite, testdb.MySQL)
}
