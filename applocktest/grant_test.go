package applocktest_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/driver/sqlserver"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applocktest"
	"github.com/gorm-applock/applock/internal/testdb"
)

// mock is a driver that, like go-sqlmock, has no server. It lists what it is sent.
type mock struct {
	driver.Conn
	sent *[]string
}

func (m mock) note(statement string) error {
	*m.sent = append(*m.sent, statement)
	return nil
}

func (m mock) Connect(context.Context) (driver.Conn, error) { return m, nil }
func (mock) Driver() driver.Driver                          { return nil }
func (mock) Close() error                                   { return nil }
func (m mock) Begin() (driver.Tx, error)                    { return m, m.note("BEGIN") }
func (m mock) Commit() error                                { return m.note("COMMIT") }
func (m mock) Rollback() error                              { return m.note("ROLLBACK") }

func (m mock) Prepare(query string) (driver.Stmt, error) {
	return nil, errors.Join(m.note(query), errors.ErrUnsupported)
}

func (m mock) ExecContext(_ context.Context, query string, _ []driver.NamedValue) (driver.Result, error) {
	return driver.RowsAffected(1), m.note(query)
}

func TestGrantAllSendsNoLockSQL(t *testing.T) {
	var sent []string
	pool := sql.OpenDB(mock{sent: &sent})
	defer func() { _ = pool.Close() }()
	for _, dialector := range []gorm.Dialector{
		postgres.New(postgres.Config{Conn: pool}), mysql.New(mysql.Config{Conn: pool, SkipInitializeWithVersion: true}), sqlserver.New(sqlserver.Config{Conn: pool}),
	} {
		sent = nil
		db, err := gorm.Open(dialector)
		require.NoError(t, err)
		recorder := applocktest.NewRecorder(t)
		require.NoError(t, errors.Join(db.Use(applocktest.GrantAll()), db.Use(applock.New(recorder))))
		require.NoError(t, applock.WithSessionLock(db, "job", func(ctx context.Context) error {
			return applock.WithAppLock(db.WithContext(ctx), "a", func(tx *gorm.DB) error {
				applocktest.AssertHeld(t, tx, "a")
				applocktest.AssertNotHeld(t, tx, "b")
				return errors.Join(applock.Fence(tx), tx.Exec("DELETE FROM a").Error)
			}, applock.Slots(2))
		}))
		recorder.FailNext("a", applock.ErrTimeout)
		assert.ErrorIs(t, applock.WithAppLock(db, "a", func(*gorm.DB) error { return nil }), applock.ErrTimeout)
		assert.Equal(t, []string{"BEGIN", "DELETE FROM a", "COMMIT"}, sent, db.Name())
	}
}

func TestGrantAllMustComeFirst(t *testing.T) {
	db := testdb.New(t, testdb.SQLite).Open(t)
	require.NoError(t, db.Use(applock.New()))
	assert.ErrorContains(t, db.Use(applocktest.GrantAll()), "before")
}
