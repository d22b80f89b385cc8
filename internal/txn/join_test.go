package txn_test

import (
	"database/sql"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/mysql"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/txn"
	"github.com/gorm-applock/applock/internal/txstate"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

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
				probes.Go(func() { assert.NoError(t, txn.RequireOpen(tx)) })
			}
			probes.Wait()
			require.NoError(t, tx.Exec("ROLLBACK").Error)
			assert.ErrorIs(t, txn.RequireOpen(tx), txstate.ErrEndedByServer)
			assert.ErrorIs(t, tx.Commit().Error, sql.ErrTxDone)
		}
	}, testdb.SQLite, testdb.MySQL)
}
