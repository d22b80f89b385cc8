package once_test

import (
	"context"
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/once"
)

func backdate(t *testing.T, db *gorm.DB) {
	t.Helper()
	require.NoError(t, db.Exec("UPDATE applock_once SET created_at = '2001-02-03 04:05:06'").Error)
}

func TestMigrateFromSeveralReplicas(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		start := make(chan struct{})
		var replicas sync.WaitGroup
		for range 4 {
			db := open(t, d)
			replicas.Go(func() {
				<-start
				assert.NoError(t, once.Migrate(db))
			})
		}
		close(start)
		replicas.Wait()

		// A replica that starts later keeps the records, and waits for no operation.
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		db := open(t, d).WithContext(ctx)
		finish := hold(t, db, finalize)
		if d.Engine != testdb.SQLite {
			require.NoError(t, once.Migrate(db))
		}
		finish()
		require.NoError(t, once.Migrate(db))
		requireReplays(t, db, finalize, "held")
	})
}

func TestMigrateRefuses(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		// SQL Server's driver reports the last missing column, and the others the first.
		require.Regexp(t, "op_key|created_at", once.Table("effects").Migrate(db))
		if d.Engine == testdb.MySQL {
			require.ErrorIs(t, db.Transaction(once.Migrate), applock.ErrUnsupported)
		}
	})
}

func TestNamedTables(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, schema := prepare(t, d), "billing"
		switch d.Engine {
		case testdb.SQLite:
			schema = "main"
		case testdb.MySQL:
			schema = db.Migrator().CurrentDatabase()
		default:
			require.NoError(t, db.Exec("CREATE SCHEMA billing").Error)
		}
		requireRuns(t, db, finalize, "default")

		// A DBA's run of the DDL, twice, and Migrate make the same table.
		statements, err := once.Table("order").DDL(db.Name())
		require.NoError(t, err)
		for _, statement := range append(statements, statements...) {
			require.NoError(t, db.Exec(statement).Error)
		}
		for _, table := range []once.Table{"order", once.Table(schema + "." + strings.Repeat("t", 48))} {
			require.NoError(t, table.Migrate(db))
			require.NoError(t, table.Migrate(db))
			for _, want := range []bool{false, true} {
				got, replayed, err := once.DoIn(db, table, finalize, effect("named"))
				require.NoError(t, err)
				require.Equal(t, want, replayed)
				require.Equal(t, "named", got)
			}
			require.NoError(t, db.Table(string(table)).Where("1 = 1").Update("created_at", gorm.Expr("'2001-02-03'")).Error)
			deleted, err := table.Purge(db, time.Hour)
			require.NoError(t, err)
			require.EqualValues(t, 1, deleted)
		}
	})
}

// Migration tools run a file one statement at a time, and end each at a semicolon.
func TestScript(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		script, err := once.DefaultTable.Script(db.Name())
		require.NoError(t, err)
		for statement := range strings.SplitSeq(strings.TrimSuffix(script+script, ";\n"), ";") {
			require.NoError(t, db.Exec(statement).Error)
		}
		require.NoError(t, doNothing(db, "first"))
		require.NoError(t, once.Migrate(db))
	})
}

func TestPoolWithoutAutocommit(t *testing.T) {
	d := testdb.New(t, testdb.MySQL)
	manual := *d
	manual.DSN += "&autocommit=0"
	db, other := open(t, &manual), prepare(t, d)
	pool, err := db.DB()
	require.NoError(t, err)
	pool.SetMaxOpenConns(1)
	// Each read through GORM leaves a transaction open on the connection.
	leaveSnapshot := func() { rows(t, db, "effects") }

	leaveSnapshot()
	require.NoError(t, once.Table("second").Migrate(db))
	leaveSnapshot()
	for _, id := range []string{"a", "b"} {
		op := once.Op{Resource: "r", ID: id}
		requireRuns(t, other, op, id)
		got, _, err := once.Peek[string](db, once.DefaultTable, op)
		require.NoError(t, err)
		require.Equal(t, id, got)
	}
	leaveSnapshot()
	requireRuns(t, db, finalize, "first")
	requireReplays(t, other, finalize, "first")

	leaveSnapshot()
	backdate(t, other)
	deleted, err := once.Purge(db, time.Hour)
	require.NoError(t, err)
	require.EqualValues(t, 3, deleted)
	require.Zero(t, rows(t, other, once.DefaultTable))
}

func TestBadTableOrDialect(t *testing.T) {
	for _, table := range []once.Table{"", "Ops", "1a", "a b", "a;b", "a\n", "a.b.c", ".a", "a.", `a"`, once.Table(strings.Repeat("a", 49))} {
		_, err := table.DDL("postgres")
		require.ErrorIs(t, err, applock.ErrInvalid, table)
	}
	_, err := once.DefaultTable.DDL("oracle")
	require.ErrorIs(t, err, applock.ErrUnsupported)
}

func TestPurge(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		db := prepare(t, d).WithContext(ctx)
		for batch := range 4 {
			var values []string
			for i := range 275 {
				values = append(values, fmt.Sprintf("(%s, 'r', 'id', %[1]s, %s, '2001-02-03')", binary(d, fmt.Sprintf("%064x", batch*275+i)), binary(d, "31")))
			}
			require.NoError(t, db.Exec("INSERT INTO applock_once VALUES "+strings.Join(values, ", ")).Error)
		}
		requireRuns(t, db, finalize, "old")
		backdate(t, db)
		recent := once.Op{Resource: "r", ID: "recent"}
		requireRuns(t, db, recent, "recent")
		if d.Engine != testdb.SQLite {
			defer hold(t, db, once.Op{Resource: "running", ID: "a"})()
		}

		deleted, err := once.Purge(db, math.MaxInt64)
		require.NoError(t, err)
		require.Zero(t, deleted)
		deleted, err = once.Purge(db, time.Minute)
		require.NoError(t, err)
		require.EqualValues(t, 1101, deleted)
		requireReplays(t, db, recent, "recent")
		requireRuns(t, db, finalize, "forgotten")
	})
}

// binary is the engine's literal for bytes given in hex.
func binary(d *testdb.Database, digits string) string {
	return fmt.Sprintf(map[testdb.Engine]string{testdb.SQLite: "x'%s'", testdb.MySQL: "x'%s'", testdb.Postgres: `'\x%s'`, testdb.SQLServer: "0x%s"}[d.Engine], digits)
}

func TestMigrateChecksTheKey(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		for table, key := range map[once.Table]string{"none": "", "other": ", PRIMARY KEY (op_id)", "longer": ", PRIMARY KEY (op_key, op_id)", "sound": ", UNIQUE (op_key)"} {
			require.NoError(t, db.Exec("CREATE TABLE t_"+string(table)+" (op_key char(32) NOT NULL, resource int, op_id char(9) NOT NULL, request_hash int, result int, created_at int"+key+")").Error)
			if err := ("t_" + table).Migrate(db); table == "sound" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, "no primary key on op_key", table)
			}
		}
	})
}
