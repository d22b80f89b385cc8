package testdb

import (
	"database/sql"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
)

var servers = []Engine{Postgres, MySQL, SQLServer}

func TestMain(m *testing.M) {
	code := Main(m)
	if err := goleak.Find(); err != nil {
		fmt.Println(err)
		code = 1
	}
	os.Exit(code)
}

// session pins one connection, so that the pool cannot hide its loss.
func session(t *testing.T, d *Database) *sql.Conn {
	t.Helper()
	pool, err := d.Open(t).DB()
	require.NoError(t, err)
	conn, err := pool.Conn(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func mustExec(t *testing.T, conn gorm.ConnPool, query string) {
	t.Helper()
	_, err := conn.ExecContext(t.Context(), query)
	require.NoError(t, err)
}

func countRows(t *testing.T, d *Database) (n int64) {
	t.Helper()
	require.NoError(t, d.Open(t).Table("items").Count(&n).Error)
	return n
}

func TestDatabasesAreSeparate(t *testing.T) {
	Each(t, func(t *testing.T, d *Database) {
		mustExec(t, session(t, d), "CREATE TABLE items (n int)")
		mustExec(t, session(t, New(t, d.Engine)), "CREATE TABLE items (n int)")
	})
}

func TestDatabaseIsDroppedDespiteAnOpenTransaction(t *testing.T) {
	Each(t, func(t *testing.T, other *Database) {
		var d *Database
		t.Run("user", func(user *testing.T) {
			d = New(user, other.Engine)
			conn := session(t, d)
			mustExec(t, conn, "CREATE TABLE items (n int)")
			mustExec(t, conn, "BEGIN")
			mustExec(t, conn, "INSERT INTO items VALUES (1)")
		})
		db, err := gorm.Open(d.Dialector(), &gorm.Config{Logger: logger.Discard})
		require.ErrorContains(t, err, d.name)
		if pool, err := db.DB(); err == nil { // an older GORM leaves it open
			require.NoError(t, pool.Close())
		}
	}, Postgres, MySQL)
}

func TestOpenGivesANewPoolForOneConfig(t *testing.T) {
	d, config := New(t, SQLite), &gorm.Config{}
	first, second := d.Open(t, config), d.Open(t, config)
	require.NotSame(t, first.ConnPool, second.ConnPool)
}

func TestKillHandsALockToItsWaiter(t *testing.T) {
	Each(t, func(t *testing.T, d *Database) {
		lock := map[Engine]string{
			Postgres:  "SELECT pg_advisory_lock(1)",
			MySQL:     "SELECT GET_LOCK(DATABASE(), 60)",
			SQLServer: "EXEC sp_getapplock 'a', 'Exclusive', 'Session', 60000",
		}[d.Engine]
		holder, waiter := session(t, d), session(t, d)
		holderID := d.SessionID(t, holder)
		require.ElementsMatch(t, []int64{holderID, d.SessionID(t, waiter)}, d.Sessions(t))
		mustExec(t, holder, lock)
		require.Zero(t, d.Waiters(t))

		granted := make(chan error, 1)
		go func() {
			_, err := waiter.ExecContext(t.Context(), lock)
			granted <- err
		}()
		await(t, "a waiter", func() bool { return d.Waiters(t) == 1 })
		d.Kill(t, holderID)
		require.NoError(t, <-granted)
		await(t, "the holder's end", func() bool { return !slices.Contains(d.Sessions(t), holderID) })
	}, servers...)
}

func TestRestartKeepsOnlyCommittedRows(t *testing.T) {
	for _, e := range []Engine{Postgres, MySQL} {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			d := NewPrivate(t, e)
			conn := session(t, d)
			for _, query := range []string{"CREATE TABLE items (n int)", "INSERT INTO items VALUES (1)", "BEGIN", "INSERT INTO items VALUES (2)"} {
				mustExec(t, conn, query)
			}
			d.Restart(t)
			require.Error(t, conn.PingContext(t.Context()))
			require.Empty(t, d.Sessions(t))
			require.EqualValues(t, 1, countRows(t, d))
		})
	}
}

func TestBouncedClientsShareASession(t *testing.T) {
	t.Parallel()
	d := New(t, Postgres).Bounced(t)
	first, second := session(t, d), session(t, d)
	require.Equal(t, d.SessionID(t, first), d.SessionID(t, second))
}
