package outbox_test

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/plugin/dbresolver"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

func TestMigrateFromManyReplicas(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		const table = outbox.Table("order") // a reserved word
		var replicas sync.WaitGroup
		begin := make(chan struct{})
		for range 8 {
			db := d.Open(t)
			replicas.Go(func() {
				<-begin
				assert.NoError(t, table.Migrate(db))
				assert.NoError(t, db.Transaction(func(tx *gorm.DB) error { return table.Add(tx, outbox.Message{}) }))
			})
		}
		close(begin)
		replicas.Wait()

		db, in := d.Open(t), newInbox()
		require.NoError(t, table.Migrate(db))
		run(t, table.NewRelay(db, in.deliver))
		in.ids(t, 8)
		_, err := outbox.Backlog(db)
		require.ErrorContains(t, err, "applock_outbox", "the default table should not exist")
	})
}

func TestMigrateRefuses(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := d.Open(t)
		for _, name := range []outbox.Table{"", "A", "a b", "a;b", `a"`, "1a", "a.b.c", "a.", "a\n", outbox.Table(strings.Repeat("a", 64))} {
			require.ErrorIs(t, name.Migrate(db), applock.ErrInvalid, "%q", name)
		}
		require.ErrorIs(t, db.Transaction(outbox.Migrate), applock.ErrInvalid)
		require.ErrorIs(t, outbox.Migrate(db.Session(&gorm.Session{DryRun: true})), applock.ErrUnsupported)
		require.NoError(t, db.Exec("CREATE TABLE applock_outbox (other int)").Error)
		require.ErrorContains(t, outbox.Migrate(db), "its columns cannot be read")
		require.NoError(t, db.Exec("CREATE TABLE keyless (seq int PRIMARY KEY, id int, topic int, msg_key int, payload int, "+
			"created_at int, due_at int, delivered_at int, lease int, attempts int, last_error int)").Error)
		log := &warnings{Interface: logger.Discard}
		db = db.Session(&gorm.Session{Logger: log})
		require.NoError(t, errors.Join(outbox.Table("sound").Migrate(db), outbox.Table("sound").Migrate(db)))
		require.Empty(t, log.text.String())
		require.NoError(t, outbox.Table("keyless").Migrate(db))
		require.Contains(t, log.text.String(), "no unique key on id")
	})
	_, err := outbox.DDL("oracle")
	require.ErrorIs(t, err, applock.ErrUnsupported)
}

func TestDDLInASchema(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := d.Open(t), newInbox()
		schema := map[testdb.Engine]string{testdb.SQLite: "main", testdb.Postgres: "public", testdb.SQLServer: "dbo"}[d.Engine]
		if d.Engine == testdb.MySQL {
			schema = db.Migrator().CurrentDatabase()
		}
		table := outbox.Table(schema + ".events")
		ddl, err := table.DDL(db.Name())
		require.NoError(t, err)
		require.NoError(t, db.Exec(ddl).Error)
		require.NoError(t, db.Transaction(func(tx *gorm.DB) error { return table.Add(tx, outbox.Message{Key: "k"}) }))
		stop := run(t, table.NewRelay(db, in.deliver))
		receive(t, in)
		stop()
		purged, err := table.Purge(db, 0)
		require.NoError(t, err)
		require.EqualValues(t, 1, purged)
	})
}

// runScript does as migration tools do: one statement at a time, each up to a semicolon.
func runScript(t *testing.T, db *gorm.DB, script string) {
	for statement := range strings.SplitSeq(strings.TrimSuffix(script, ";\n"), ";") {
		require.NoError(t, db.Exec(statement).Error)
	}
}

func TestScript(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, log := d.Open(t), &warnings{Interface: logger.Discard}
		script, err := outbox.DefaultTable.Script(db.Name())
		require.NoError(t, err)
		runScript(t, db, script+script)
		require.NoError(t, addAfter(db, time.Hour, outbox.Message{}))
		require.NoError(t, outbox.Migrate(db.Session(&gorm.Session{Logger: log})))
		require.Empty(t, log.text.String())
	})
}

func TestNothingGoesToAReplica(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		// Only the source gets the table.
		db, in := testdb.New(t, d.Engine).Open(t, &gorm.Config{PrepareStmt: true}), newInbox()
		require.NoError(t, db.Use(applock.New()))
		resolver := dbresolver.Register(dbresolver.Config{
			Sources:  []gorm.Dialector{d.Dialector()},
			Replicas: []gorm.Dialector{testdb.New(t, d.Engine).Dialector()},
		})
		require.NoError(t, db.Use(resolver))
		defer resolver.SetMaxIdleConns(0)
		require.NoError(t, outbox.Migrate(db))
		require.NoError(t, applock.WithAppLock(db, "k", func(tx *gorm.DB) error { return outbox.Add(tx, outbox.Message{Key: "k"}) }))
		awaitBacklog(t, d.Open(t), 1, 0)
		defer start(t, db.Clauses(dbresolver.Read), in.deliver)()
		receive(t, in)
		awaitBacklog(t, db, 0, 0)
	})
}
