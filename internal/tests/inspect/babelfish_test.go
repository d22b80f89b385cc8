package inspect_test

import (
	"context"
	"database/sql"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlserver"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// standInViews is a pool that reads tables in place of the two views that Babelfish lacks.
type standInViews struct{ *sql.DB }

var toStandIns = strings.NewReplacer("sys.dm_tran_", "dbo.dm_tran_")

func (p standInViews) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	return p.DB.QueryContext(ctx, toStandIns.Replace(query), args...)
}

func (p standInViews) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	return p.DB.ExecContext(ctx, toStandIns.Replace(query), args...)
}

// The tables have the columns that Microsoft documents, so this checks the T-SQL but not what the real views show.
func TestSQLServerInspectAndTerminateOnStandInViews(t *testing.T) {
	world.Each(t, func(w *world.World) {
		if !w.Babelfish {
			w.Skip("the other tests read the real views")
		}
		pool, victim := world.SQLDB(w, w.Rival), w.Begin(w.DB)
		require.NoError(w, applock.Acquire(victim, []string{"a"}))
		session := w.SessionID(w, victim.Statement.ConnPool)
		exec := func(query string, args ...any) {
			_, err := pool.Exec(query, args...)
			require.NoError(w, err)
		}
		exec(`CREATE TABLE dm_tran_locks (resource_type nvarchar(60), resource_database_id int, resource_description nvarchar(256),
	request_mode nvarchar(60), request_status nvarchar(60), request_session_id int, request_owner_type nvarchar(60), request_owner_id bigint);
CREATE TABLE dm_tran_active_transactions (transaction_id bigint, transaction_begin_time datetime)`)
		exec("INSERT dm_tran_active_transactions VALUES (7, DATEADD(minute, -1, GETDATE()))")
		long := strings.Repeat("x", 32)
		for _, name := range []string{"a", "A", long} {
			exec(`INSERT dm_tran_locks VALUES (N'APPLICATION', DB_ID(), CONCAT(DATABASE_PRINCIPAL_ID(N'dbo'), N':[', @p1, N']:(1f)   '),
	N'S', N'GRANT', @p2, N'TRANSACTION', 7)`, name, session)
		}
		db, err := gorm.Open(sqlserver.New(sqlserver.Config{Conn: standInViews{pool}}), &gorm.Config{Logger: logger.Discard})
		require.NoError(w, err)
		require.NoError(w, db.Use(applock.New(applock.Principal("dbo"))))
		list := func(names ...string) (infos []applock.LockInfo) {
			for range 3 { // a session's first statement can outlast Inspect's limit
				if infos, err = applock.Inspect(db, names...); err == nil {
					break
				}
			}
			require.NoError(w, err)
			return infos
		}

		assert.Len(w, list(), 3)
		infos := list("a", long+"y")
		require.Len(w, infos, 2)
		holder := infos[0]
		assert.Equal(w, []bool{false, true}, []bool{holder.Inexact, infos[1].Inexact})
		assert.Equal(w, []any{session, applock.Shared, true, "Transaction"}, []any{holder.SessionID, holder.Mode, holder.Granted, holder.Owner})
		assert.GreaterOrEqual(w, holder.Age, 59*time.Second)

		exec("UPDATE dm_tran_locks SET request_owner_id = 8")
		assert.ErrorIs(w, applock.Terminate(db, holder), applock.ErrNotHeld)
		require.NoError(w, victim.Exec("SELECT 1").Error)
		require.NoError(w, applock.Terminate(db, list("a")[0]))
		w.AwaitFree("a")
	}, testdb.SQLServer)
}
