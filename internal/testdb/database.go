package testdb

import (
	"context"
	"crypto/rand"
	"database/sql/driver"
	"fmt"
	"io"
	"log"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/glebarez/sqlite"
	mysqldriver "github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/driver/sqlserver"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
)

const dropTimeout = 20 * time.Second

func init() { _ = mysqldriver.SetLogger(log.New(io.Discard, "", 0)) }

// Database is an empty database that lasts for one test.
type Database struct {
	Engine Engine
	DSN    string
	// Babelfish and MariaDB say which server stands behind the engine.
	Babelfish, MariaDB bool
	// Wrap, if set, is applied to the driver's connector of each pool.
	Wrap func(driver.Connector) driver.Connector

	name    string
	server  *server
	private bool
}

// New creates a database on the engine's shared server, or skips the test if there is none.
func New(tb testing.TB, e Engine) *Database {
	tb.Helper()
	skipUnlisted(tb, e)
	if e == SQLite {
		d := &Database{Engine: e, DSN: filepath.Join(tb.TempDir(), "test.db") + "?_pragma=busy_timeout(10000)&_pragma=synchronous(off)"}
		require.NoError(tb, d.Open(tb).Exec("PRAGMA journal_mode = WAL").Error)
		return d
	}
	s, err := shared[e]()
	need(tb, string(e), err)
	d := s.newDatabase(tb)
	tb.Cleanup(func() { d.drop(tb) })
	return d
}

// NewPrivate creates a database on a throwaway server of its own, which Restart may crash.
func NewPrivate(tb testing.TB, e Engine) *Database {
	tb.Helper()
	d := privateServer(tb, e, string(e)).newDatabase(tb)
	d.private = true
	return d
}

// privateServer starts a server that lasts for the test. APPLOCK_TEST_REQUIRE knows it by name.
func privateServer(tb testing.TB, e Engine, name string, args ...string) *server {
	tb.Helper()
	skipUnlisted(tb, e)
	s, err := throwaway(e, args...)
	need(tb, name, err)
	tb.Cleanup(s.close)
	return s
}

// on returns the same database on another server of its cluster.
func (d *Database) on(tb testing.TB, s *server) *Database {
	tb.Helper()
	moved := d.via(tb, s.process.address())
	moved.server = s
	return moved
}

func (s *server) newDatabase(tb testing.TB) *Database {
	tb.Helper()
	name := "applock_" + strings.ToLower(rand.Text()[:12])
	dsn, err := rewriteDSN(s.engine, s.dsn, name, "")
	require.NoError(tb, err)
	d := &Database{Engine: s.engine, DSN: dsn, name: name, server: s,
		Babelfish: strings.Contains(s.version, "Babelfish"), MariaDB: strings.Contains(s.version, "MariaDB")}
	var snapshot string
	if s.engine == SQLServer {
		s.ddl.Lock()
		defer s.ddl.Unlock()
		snapshot, err = snapshotSetting(d.Babelfish)
		require.NoError(tb, err)
	}
	statement := "CREATE DATABASE " + name
	if s.copiesFiles {
		statement += " STRATEGY FILE_COPY"
		if spare := s.takeSpare(); spare != "" {
			statement = "ALTER DATABASE " + spare + " RENAME TO " + name
		}
	}
	require.NoError(tb, s.admin.Exec(statement).Error)
	if snapshot != "" { // now, as it waits until the database has no other connection
		require.NoError(tb, s.admin.Exec("ALTER DATABASE "+name+" SET READ_COMMITTED_SNAPSHOT "+snapshot).Error)
	}
	return d
}

// drop is best effort. It first ends the sessions that a test left, which would block it.
func (d *Database) drop(tb testing.TB) {
	if d.Engine == SQLServer {
		d.server.ddl.Lock()
		defer d.server.ddl.Unlock()
	}
	ctx, cancel := context.WithTimeout(context.Background(), dropTimeout)
	defer cancel()
	admin := d.server.admin.WithContext(ctx)
	statement := "DROP DATABASE " + d.name
	switch {
	case d.Engine == Postgres:
		d.server.endSessions(ctx, d.name)
		if d.recycle(ctx) {
			return
		}
		statement += " WITH (FORCE)"
	case d.Engine == SQLServer && !d.Babelfish:
		// KILL does not wait for the session's end, and the id of a closed one may already be another test's.
		admin.Exec("ALTER DATABASE " + d.name + " SET SINGLE_USER WITH ROLLBACK IMMEDIATE")
	default:
		var sessions []int64
		admin.Raw(d.sessionSQL().all, d.name).Scan(&sessions)
		for _, id := range sessions {
			admin.Exec(fmt.Sprintf(d.sessionSQL().kill, id))
		}
	}
	if err := admin.Exec(statement).Error; err != nil {
		tb.Logf("database %s was not dropped: %v", d.name, err)
	}
}

// Dialector opens dsn on an engine. Child processes use it.
func Dialector(e Engine, dsn string) gorm.Dialector {
	return map[Engine]func(string) gorm.Dialector{SQLite: sqlite.Open, Postgres: postgres.Open, MySQL: mysql.Open, SQLServer: sqlserver.Open}[e](dsn)
}

// Dialector opens the database.
func (d *Database) Dialector() gorm.Dialector {
	dialector := Dialector(d.Engine, d.DSN)
	if d.Wrap != nil {
		dialector = WrappedDialector(d.Engine, d.DSN, d.Wrap)
	}
	if d.Babelfish {
		return babelfish{dialector.(*sqlserver.Dialector)}
	}
	return dialector
}

// Open returns a new pool, with no plugin and by default no log, that lasts for the test.
func (d *Database) Open(tb testing.TB, opts ...gorm.Option) *gorm.DB {
	tb.Helper()
	// GORM keeps the pool in the Config that it is given, so two pools must not share one.
	opts = slices.Clone(opts)
	for i, opt := range opts {
		if config, ok := opt.(*gorm.Config); ok {
			own := *config
			opts[i] = &own
		}
	}
	db, err := gorm.Open(d.Dialector(), opts...)
	require.NoError(tb, err)
	if db.Logger == logger.Default {
		db.Logger = logger.Discard
	}
	pool, err := db.DB()
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = pool.Close() })
	return db
}

// via returns the same database at another address.
func (d *Database) via(tb testing.TB, address string) *Database {
	tb.Helper()
	moved := *d
	var err error
	moved.DSN, err = rewriteDSN(d.Engine, d.DSN, d.name, address)
	require.NoError(tb, err)
	return &moved
}

// Proxied returns the same database behind a fault proxy. It skips the test on SQLite.
func (d *Database) Proxied(tb testing.TB) (*Database, *Proxy) {
	tb.Helper()
	if d.Engine == SQLite {
		tb.Skip("SQLite has no wire")
	}
	p := startProxy(tb, d)
	return d.via(tb, p.listener.Addr().String()), p
}

// WithFallback returns the same PostgreSQL database with other's address as the DSN's second host.
// The DSN asks for a server that takes writes.
func (d *Database) WithFallback(tb testing.TB, other *Database) *Database {
	tb.Helper()
	require.Equal(tb, Postgres, d.Engine, "only PostgreSQL's driver takes several hosts")
	both := d.via(tb, d.address(tb)+","+other.address(tb))
	both.DSN += "&target_session_attrs=read-write"
	return both
}

func (d *Database) address(tb testing.TB) string {
	tb.Helper()
	address, err := addressOf(d.Engine, d.DSN)
	require.NoError(tb, err)
	return address
}
