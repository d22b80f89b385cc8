package applock_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestWithoutThePluginNothingRuns(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		bare := w.Open(w)
		assert.ErrorIs(w, applock.WithAppLock(bare, "a", w.MustNotRun), applock.ErrNotInstalled)
		assert.ErrorIs(w, applock.Check(bare), applock.ErrNotInstalled)
		assert.ErrorIs(w, bare.Scopes(applock.Lock("a")).Model(&world.Counter{ID: 1}).Update("total", 1).Error, applock.ErrNotInstalled)
		_, err := gorm.G[world.Counter](bare, applock.Lock("a")).Where("id = 1").Update(w.Context(), "total", 1)
		assert.ErrorIs(w, err, applock.ErrNotInstalled)
		assert.Zero(w, w.Total())
	}, testdb.SQLite)
}

type renamed struct{ gorm.Dialector }

func (renamed) Name() string { return "oracle" }

func TestRegistrationRefusesWhatItCannotKeep(t *testing.T) {
	world.Each(t, func(w *world.World) {
		for _, opt := range []applock.Option{applock.Shared, applock.Exclusive, applock.Also("a", applock.Shared), applock.MaxLocks(0)} {
			assert.ErrorIs(w, w.Open(w).Use(applock.New(opt)), applock.ErrInvalid)
		}
		unknown := w.Open(w)
		unknown.Dialector = renamed{unknown.Dialector}
		assert.ErrorIs(w, unknown.Use(applock.New()), applock.ErrUnsupported)
		assert.ErrorIs(w, applock.WithAppLock(unknown, "a", w.MustNotRun), applock.ErrUnsupported)
	}, testdb.SQLite)
}

func TestInvalidRequestsSendNothing(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	for _, name := range []string{"", "a\x00b", "\xff", strings.Repeat("a", 4097), applock.Name("a", 1.5)} {
		assert.ErrorIs(t, applock.WithAppLock(w.DB, name, w.MustNotRun), applock.ErrInvalid)
		assert.ErrorIs(t, applock.WithAppLock(w.DB, "a", w.MustNotRun, applock.Also(name, applock.Shared)), applock.ErrInvalid)
		assert.ErrorIs(t, w.DB.Scopes(applock.Lock(name)).Create(&world.Counter{ID: 1}).Error, applock.ErrInvalid)
	}
	for _, opt := range []applock.Option{
		nil, applock.NoLock, applock.Mode(99), applock.Also("b", applock.SharedIntentExclusive), applock.Timeout(-time.Second), applock.Retry(-1),
		applock.Principal(""), applock.Principal(strings.Repeat("p", 129)), applock.Isolation(42), applock.Heartbeat(0), applock.Observe(nil), applock.Intercept(nil),
	} {
		assert.ErrorIs(t, applock.WithAppLock(w.DB, "a", w.MustNotRun, opt), applock.ErrInvalid)
	}
	assert.ErrorIs(t, applock.WithAppLocks(w.DB, nil, w.MustNotRun), applock.ErrInvalid)
	assert.ErrorIs(t, applock.WithAppLock(w.DB, "a", nil), applock.ErrInvalid)
	assert.ErrorIs(t, applock.WithAppLock(nil, "a", w.MustNotRun), applock.ErrInvalid)
	assert.ErrorIs(t, applock.WithAppLocks(w.DB, world.Numbered(1001), w.MustNotRun), applock.ErrTooManyLocks)
	assert.ErrorIs(t, applock.Acquire(w.DB, []string{"a"}), applock.ErrNoTransaction)
	assert.Empty(t, peer.Requests())
}

func TestWrapKeepsGORMsMethods(t *testing.T) {
	world.Each(t, func(w *world.World) {
		ctx, cancel := context.WithCancel(w.Context())
		cancel()
		db := applock.Wrap(w.DB)
		assert.ErrorIs(w, db.WithContext(ctx).WithAppLock("a", w.MustNotRun), context.Canceled)
		pool, err := db.DB()
		require.NoError(w, err)
		assert.NoError(w, pool.Ping())
	})
}

func TestConditionsReachFnAsInATransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		err := applock.WithAppLock(w.DB.Where("id = ?", 2), "a", world.Increment)
		assert.ErrorIs(w, err, gorm.ErrRecordNotFound)
	}, testdb.SQLite)
}

func TestPinnedConnectionIsUsedAndKept(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Connection(func(pinned *gorm.DB) error {
			session := w.SessionID(w, pinned.Statement.ConnPool)
			require.NoError(w, applock.WithAppLock(pinned, "a", func(tx *gorm.DB) error {
				assert.Equal(w, session, w.SessionID(w, tx.Statement.ConnPool))
				return nil
			}))
			refused := pinned.Session(&gorm.Session{}).Scopes(applock.Lock("a")).Raw("SELECT 1").Row()
			assert.ErrorIs(w, refused.Scan(new(int)), applock.ErrNoTransaction)
			assert.Equal(w, session, w.SessionID(w, pinned.Statement.ConnPool))
			assert.False(w, w.Busy("a"))
			return nil
		}))
	}, world.Servers...)
}

func TestMySQLRefusesATransactionWhoseEndItCannotSee(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Wrap = nil
		db := w.Pool()
		raw, err := world.SQLDB(w, db).Begin()
		require.NoError(w, err)
		tx := db.WithContext(w.Context())
		tx.Statement.ConnPool = raw
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), applock.ErrUnsupported)
		assert.NoError(w, raw.Rollback())
	}, testdb.MySQL)
}

func TestSQLiteRefusesATransactionThatReadFirst(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		tx := w.Begin(w.DB)
		require.NoError(w, tx.Take(&world.Counter{}).Error)
		require.NoError(w, applock.WithAppLock(w.Rival, "a", world.Increment))
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), applock.ErrStaleSnapshot)
	}, testdb.SQLite)
}

func TestSQLiteImmediateTransactionsHeedTheTimeout(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Hold(w.Rival, "a")
		w.DSN += "&_txlock=immediate"
		assert.ErrorIs(w, applock.WithAppLock(w.Pool(), "a", w.MustNotRun, applock.Timeout(world.Brief)), applock.ErrTimeout)
	}, testdb.SQLite)
}

func TestWaitLeavesSessionSettingsAlone(t *testing.T) {
	world.Each(t, func(w *world.World) {
		sql := map[testdb.Engine][3]string{
			testdb.Postgres: {"SET lock_timeout = '77s'", "SHOW lock_timeout", "77s"},
			testdb.SQLite:   {"PRAGMA busy_timeout = 77", "PRAGMA busy_timeout", "77"},
		}[w.Engine]
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		require.NoError(w, w.DB.Exec(sql[0]).Error)
		for _, resources := range [][]string{{"a"}, {"a", "b"}} {
			release := w.Hold(w.Rival, "a")
			done := world.Start(func() error {
				return applock.WithAppLocks(w.DB, resources, func(tx *gorm.DB) error {
					var setting string
					err := tx.Raw(sql[1]).Scan(&setting).Error
					assert.Equal(w, sql[2], setting)
					return err
				})
			})
			w.AwaitWaiters(w.DB, "a", 1)
			if w.Engine == testdb.Postgres {
				w.AwaitServerWaiters(1)
			}
			release()
			require.NoError(w, <-done)
		}
	}, testdb.Postgres, testdb.SQLite)
}

type traces struct {
	logger.Interface
	mu    sync.Mutex
	lines []string
}

func (l *traces) Trace(_ context.Context, _ time.Time, line func() (string, int64), _ error) {
	sql, _ := line()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, sql)
}

func TestLockSQLIsTraced(t *testing.T) {
	world.Each(t, func(w *world.World) {
		log := &traces{Interface: logger.Discard}
		require.NoError(w, applock.WithAppLock(w.DB.Session(&gorm.Session{Logger: log}), "a\nforged", world.Nothing))
		all := strings.Join(log.lines, " ")
		assert.Regexp(w, "sp_getapplock|pg_advisory_xact_lock|GET_LOCK|PRAGMA", all)
		assert.NotContains(w, all, "\nforged")
	})
}

func TestMigrationRunsUnderALock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, applock.WithAppLock(w.DB, "migrate", func(tx *gorm.DB) error {
			defer func() { assert.True(w, w.Busy("migrate")) }()
			return tx.AutoMigrate(&world.Counter{}, &world.Note{}, &world.Stock{})
		}))
		assert.True(w, w.Rival.Migrator().HasTable(&world.Stock{}))
	})
}

func TestReadOnlyMySQLServerIsRefused(t *testing.T) {
	t.Parallel()
	w := world.New(t, testdb.NewPrivate(t, testdb.MySQL))
	require.NoError(t, w.DB.Exec("SET GLOBAL read_only = ON").Error)
	assert.ErrorIs(t, applock.WithAppLock(w.DB, "a", w.MustNotRun), applock.ErrUnsupported)
}

// Aurora's readers have this setting, and read_only off.
func TestMySQLServerWithReadOnlyInnoDBIsRefused(t *testing.T) {
	t.Parallel()
	d := testdb.NewPrivate(t, testdb.MySQL)
	d.Reconfigure(t, "--innodb-read-only")
	w := world.New(t, d)
	assert.ErrorIs(t, applock.WithAppLock(w.DB, "a", w.MustNotRun), applock.ErrUnsupported)
}
