package outbox_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

// Each user has exactly what docs/outbox.md lists.
func TestDocumentedGrants(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		open(t, d)
		user := func(grants string) *gorm.DB { return d.AsUser(t, grants+" ON applock_outbox").Open(t) }
		writer, reader, relay, janitor := user("INSERT"), user("SELECT"), user("SELECT, UPDATE"), user("SELECT, DELETE")
		require.NoError(t, outbox.Migrate(reader))

		require.NoError(t, writer.Use(applock.New()))
		require.NoError(t, applock.WithAppLock(writer, "k", func(tx *gorm.DB) error { return outbox.Add(tx, numbered("k", 1, 5)...) }))
		require.NoError(t, addAfter(writer, time.Millisecond, outbox.Message{ID: "bad"}))
		require.NoError(t, d.Open(t).Exec("UPDATE applock_outbox SET lease = 42 WHERE topic = '0'").Error)
		_, err := outbox.Backlog(writer)
		require.ErrorContains(t, err, "denied")

		stop := start(t, relay, func(_ context.Context, m outbox.Message) error {
			if m.ID == "bad" {
				return errDeclined
			}
			return nil
		}, outbox.MaxAttempts(2), outbox.OnError(func(err error) {
			if !errors.Is(err, errDeclined) {
				t.Error(err)
			}
		}))
		awaitBacklog(t, reader, 0, 1)
		requireCount(t, 1)(outbox.Requeue(relay, "bad"))
		awaitBacklog(t, reader, 0, 1)
		stop()
		letters, err := outbox.DeadLetters(reader, 10)
		require.NoError(t, err)
		require.Len(t, letters, 1)
		requireCount(t, 1)(outbox.Discard(janitor, "bad"))
		add(t, writer, outbox.Message{ID: "canceled"})
		requireCancel(t, true, janitor, "canceled")
		requireCount(t, 5)(outbox.Purge(janitor, 0))
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

func TestDocumentedGrantsToCreateTheTable(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		if d.Babelfish {
			t.Skip("Babelfish cannot grant CREATE TABLE")
		}
		require.NoError(t, outbox.Migrate(d.AsUser(t, map[testdb.Engine][]string{
			testdb.Postgres:  {"CREATE ON SCHEMA public"},
			testdb.MySQL:     {"CREATE, SELECT ON *"},
			testdb.SQLServer: {"CREATE TABLE", "ALTER, SELECT ON SCHEMA::dbo"},
		}[d.Engine]...).Open(t)))
		require.NoError(t, addAfter(d.Open(t), time.Hour, outbox.Message{}))
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

// On PostgreSQL no grant allows it: the user must own the table.
func TestDocumentedGrantsToUpgrade(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		if d.Babelfish {
			t.Skip("Babelfish cannot grant ALTER")
		}
		createReleased(t, d, "v1")
		add(t, d.Open(t), outbox.Message{}) // SQL Server asks for UPDATE to fill the new column of stored rows
		grants := map[testdb.Engine]string{testdb.MySQL: "SELECT, ALTER, CREATE, INSERT", testdb.SQLServer: "SELECT, ALTER, UPDATE"}[d.Engine]
		require.NoError(t, outbox.Migrate(d.AsUser(t, grants+" ON applock_outbox").Open(t)))
		require.NoError(t, addAfter(d.Open(t), time.Hour, outbox.Message{}))
	}, testdb.MySQL, testdb.SQLServer)
}

func TestMigrateWithoutTheRightToUpgrade(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		createReleased(t, d, "v1")
		log := &warnings{Interface: logger.Discard}
		require.NoError(t, outbox.Migrate(d.AsUser(t, "SELECT ON applock_outbox").Open(t, &gorm.Config{Logger: log})))
		require.Contains(t, log.text.String(), "UpgradeScript")
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}
