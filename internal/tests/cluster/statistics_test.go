package cluster_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestNamesAddNoEntriesToPgStatStatements(t *testing.T) {
	t.Parallel()
	d := testdb.NewPrivate(t, testdb.Postgres)
	require.NoError(t, d.Open(t).Exec("ALTER SYSTEM SET shared_preload_libraries = 'pg_stat_statements'").Error)
	d.Restart(t)
	admin := d.Open(t)
	require.NoError(t, admin.Exec("CREATE EXTENSION pg_stat_statements").Error)

	nothing := func(*gorm.DB) error { return nil }
	ways := map[string]func(db *gorm.DB, name string, timeout applock.Option) error{
		"two names": func(db *gorm.DB, name string, timeout applock.Option) error {
			return applock.WithAppLocks(db, []string{name, name + "b"}, nothing, timeout)
		},
		"repeatable read": func(db *gorm.DB, name string, timeout applock.Option) error {
			return applock.WithAppLock(db, name, nothing, timeout, applock.Isolation(sql.LevelRepeatableRead))
		},
		"announced": func(db *gorm.DB, name string, timeout applock.Option) error {
			return applock.WithAppLock(db, name, nothing, timeout, applock.Announce())
		},
		"session": func(db *gorm.DB, name string, timeout applock.Option) error {
			return applock.WithSessionLock(db, name, func(context.Context) error { return nil }, timeout)
		},
	}
	for _, newWorld := range []func(*testing.T, *testdb.Database) *world.World{world.New, world.NewWithTable} {
		for _, d.Wrap = range []func(driver.Connector) driver.Connector{nil, applock.Connector} {
			w := newWorld(t, d)
			for way, run := range ways {
				require.NoError(t, run(w.DB, "first", world.NoWait))
				require.NoError(t, admin.Exec("SELECT pg_stat_statements_reset()").Error)
				for i, name := range world.Numbered(world.Size(30, 500)) {
					require.NoError(t, run(w.DB, name, applock.Timeout(world.Patience+time.Duration(i)*time.Second)))
				}
				var entries []string
				require.NoError(t, admin.Raw("SELECT query FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'").Scan(&entries).Error)
				t.Logf("%s, table %t, Connector %t: %d entries", way, w.Table, d.Wrap != nil, len(entries))
				assert.NotEmpty(t, entries, way)
				assert.LessOrEqual(t, len(entries), 15, "%s: %q", way, entries)
			}
		}
	}
}
