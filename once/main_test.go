package once_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
	"github.com/gorm-applock/applock/once"
)

func TestMain(m *testing.M) {
	if role := os.Getenv(childRole); role != "" {
		child(role)
		return
	}
	os.Exit(testdb.Main(m))
}

var servers = []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer}

var finalize = once.Op{Resource: "invoice:481", ID: "finalize"}

// open returns a new pool with the plugin.
func open(tb testing.TB, d *testdb.Database, opts ...gorm.Option) *gorm.DB {
	tb.Helper()
	db := d.Open(tb, opts...)
	locktest.Use(tb, d, db)
	return db
}

// prepare is open, and creates the tables.
func prepare(tb testing.TB, d *testdb.Database) *gorm.DB {
	tb.Helper()
	db := open(tb, d)
	require.NoError(tb, once.Migrate(db))
	require.NoError(tb, db.Exec("CREATE TABLE effects (note varchar(64) NOT NULL)").Error)
	return db
}

// effect is an fn that writes note and returns it.
func effect(note string) func(*gorm.DB) (string, error) {
	return func(tx *gorm.DB) (string, error) {
		return note, tx.Exec("INSERT INTO effects (note) VALUES (?)", note).Error
	}
}

func rows(tb testing.TB, db *gorm.DB, table once.Table) (n int64) {
	tb.Helper()
	require.NoError(tb, db.Table(string(table)).Count(&n).Error)
	return n
}

func requireRuns(tb testing.TB, db *gorm.DB, op once.Op, note string) {
	tb.Helper()
	got, replayed, err := once.Do(db, op, effect(note))
	require.NoError(tb, err)
	require.False(tb, replayed)
	require.Equal(tb, note, got)
}

func requireReplays(tb testing.TB, db *gorm.DB, op once.Op, want string, opts ...applock.Option) {
	tb.Helper()
	got, replayed, err := once.Do(db, op, effect("duplicate"), opts...)
	require.NoError(tb, err)
	require.True(tb, replayed)
	require.Equal(tb, want, got)
}

// hold starts op and returns once its fn is running. finish lets it commit.
func hold(tb testing.TB, db *gorm.DB, op once.Op, opts ...applock.Option) (finish func()) {
	tb.Helper()
	running, release, done := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	go func() {
		_, _, err := once.Do(db, op, func(*gorm.DB) (string, error) {
			close(running)
			select {
			case <-release:
			case <-tb.Context().Done():
			}
			return "held", nil
		}, opts...)
		done <- err
	}()
	select {
	case <-running:
	case err := <-done:
		tb.Fatalf("fn did not run: %v", err)
	}
	return func() {
		close(release)
		require.NoError(tb, <-done)
	}
}
