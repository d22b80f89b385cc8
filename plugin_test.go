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
)

func TestWithoutThePluginNothingRuns(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		bare := w.Open(w)
		assert.ErrorIs(w, applock.WithAppLock(bare, "a", w.mustNotRun), applock.ErrNotInstalled)
		assert.ErrorIs(w, applock.Check(bare), applock.ErrNotInstalled)
		assert.ErrorIs(w, bare.Scopes(applock.Lock("a")).Model(&counter{ID: 1}).Update("total", 1).Error, applock.ErrNotInstalled)
		_, err := gorm.G[counter](bare, applock.Lock("a")).Where("id = 1").Update(w.Context(), "total", 1)
		assert.ErrorIs(w, err, applock.ErrNotInstalled)
		assert.Zero(w, w.total())
	}, testdb.SQLite)
}

type renamed struct{ gorm.Dialector }

func (renamed) Name() string { return "oracle" }

func TestRegistrationRefusesWhatItCannotKeep(t *testing.T) {
	each(t, func(w *world) {
		for _, opt := range []applock.Option{applock.Shared, applock.Exclusive, applock.Also("a", applock.Shared), applock.MaxLocks(0)} {
			assert.ErrorIs(w, w.Open(w).Use(applock.New(opt)), applock.ErrInvalid)
		}
		unknown := w.Open(w)
		unknown.Dialector = renamed{unknown.Dialector}
		assert.ErrorIs(w, unknown.Use(applock.New()), applock.ErrUnsupported)
		assert.ErrorIs(w, applock.WithAppLock(unknown, "a", w.mustNotRun), applock.ErrUnsupported)
	}, testdb.SQLite)
}

func TestInvalidRequestsSendNothing(t *testing.T) {
	w, peer := scripted(t, nil)
	for _, name := range []string{"", "a\x00b", "\xff", strings.Repeat("a", 4097), applock.Name("a", 1.5)} {
		assert.ErrorIs(t, applock.WithAppLock(w.db, name, w.mustNotRun), applock.ErrInvalid)
		assert.ErrorIs(t, applock.WithAppLock(w.db, "a", w.mustNotRun, applock.Also(name, applock.Shared)), applock.ErrInvalid)
		assert.ErrorIs(t, w.db.Scopes(applock.Lock(name)).Create(&counter{ID: 1}).Error, applock.ErrInvalid)
	}
	for _, opt := range []applock.Option{
		nil, applock.NoLock, applock.Mode(99), applock.Also("b", applock.SharedIntentExclusive), applock.Timeout(-time.Second), applock.Retry(-1),
		applock.Principal(""), applock.Principal(strings.Repeat("p", 129)), applock.Isolation(42), applock.Heartbeat(0), applock.Observe(nil), applock.Intercept(nil),
	} {
		assert.ErrorIs(t, applock.WithAppLock(w.db, "a", w.mustNotRun, opt), applock.ErrInvalid)
	}
	assert.ErrorIs(t, applock.WithAppLocks(w.db, nil, w.mustNotRun), applock.ErrInvalid)
	assert.ErrorIs(t, applock.WithAppLock(w.db, "a", nil), applock.ErrInvalid)
	assert.ErrorIs(t, applock.WithAppLock(nil, "a", w.mustNotRun), applock.ErrInvalid)
	assert.ErrorIs(t, applock.WithAppLocks(w.db, numbered(1001), w.mustNotRun), applock.ErrTooManyLocks)
	assert.ErrorIs(t, applock.Acquire(w.db, []string{"a"}), applock.ErrNoTransaction)
	assert.Empty(t, peer.Requests())
}

func TestWrapKeepsGORMsMethods(t *testing.T) {
	each(t, func(w *world) {
		ctx, cancel := context.WithCancel(w.Context())
		cancel()
		db := applock.Wrap(w.db)
		assert.ErrorIs(w, db.WithContext(ctx).WithAppLock("a", w.mustNotRun), context.Canceled)
		pool, err := db.DB()
		require.NoError(w, err)
		assert.NoError(w, pool.Ping())
	})
}

func TestConditionsReachFnAsInATransaction(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		err := applock.WithAppLock(w.db.Where("id = ?", 2), "a", increment)
		assert.ErrorIs(w, err, gorm.ErrRecordNotFound)
	}, testdb.SQLite)
}

func TestPinnedConnectionIsUsedAndKept(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, w.db.Connection(func(pinned *gorm.DB) error {
			session := w.SessionID(w, pinned.Statement.ConnPool)
			require.NoError(w, applock.WithAppLock(pinned, "a", func(tx *gorm.DB) error {
				assert.Equal(w, session, w.SessionID(w, tx.Statement.ConnPool))
				return nil
			}))
			refused := pinned.Session(&gorm.Session{}).Scopes(applock.Lock("a")).Raw("SELECT 1").Row()
			assert.ErrorIs(w, refused.Scan(new(int)), applock.ErrNoTransaction)
			assert.Equal(w, session, w.SessionID(w, pinned.Statement.ConnPool))
			assert.False(w, w.busy("a"))
			return nil
		}))
	}, servers...)
}

func TestMySQLRefusesATransactionWhoseEndItCannotSee(t *testing.T) {
	each(t, func(w *world) {
		w.Wrap = nil
		db := w.pool()
		raw, err := sqlDB(w, db).Begin()
		require.NoError(w, err)
		tx := db.WithContext(w.Context())
		tx.Statement.ConnPool = raw
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), applock.ErrUnsupported)
		assert.NoError(w, raw.Rollback())
	}, testdb.MySQL)
}

func TestSQLiteRefusesATransactionThatReadFirst(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		tx := w.begin(w.db)
		require.NoError(w, tx.Take(&counter{}).Error)
		require.NoError(w, applock.WithAppLock(w.rival, "a", increment))
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), applock.ErrStaleSnapshot)
	}, testdb.SQLite)
}

func TestSQLiteImmediateTransactionsHeedTheTimeout(t *testing.T) {
	each(t, func(w *world) {
		w.hold(w.rival, "a")
		w.DSN += "&_txlock=immediate"
		assert.ErrorIs(w, applock.WithAppLock(w.pool(), "a", w.mustNotRun, applock.Timeout(brief)), applock.ErrTimeout)
	}, testdb.SQLite)
}

func TestWaitLeavesSessionSettingsAlone(t *testing.T) {
	each(t, func(w *world) {
		sql := map[testdb.Engine][3]string{
			testdb.Postgres: {"SET lock_timeout = '77s'", "SHOW lock_timeout", "77s"},
			testdb.SQLite:   {"PRAGMA busy_timeout = 77", "PRAGMA busy_timeout", "77"},
		}[w.Engine]
		sqlDB(w, w.db).SetMaxOpenConns(1)
		require.NoError(w, w.db.Exec(sql[0]).Error)
		for _, resources := range [][]string{{"a"}, {"a", "b"}} {
			release := w.hold(w.rival, "a")
			done := start(func() error {
				return applock.WithAppLocks(w.db, resources, func(tx *gorm.DB) error {
					var setting string
					err := tx.Raw(sql[1]).Scan(&setting).Error
					assert.Equal(w, sql[2], setting)
					return err
				})
			})
			w.awaitWaiters(w.db, "a", 1)
			if w.Engine == testdb.Postgres {
				w.awaitServerWaiters(1)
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
	each(t, func(w *world) {
		log := &traces{Interface: logger.Discard}
		require.NoError(w, applock.WithAppLock(w.db.Session(&gorm.Session{Logger: log}), "a\nforged", nothing))
		all := strings.Join(log.lines, " ")
		assert.Regexp(w, "sp_getapplock|pg_advisory_xact_lock|GET_LOCK|PRAGMA", all)
		assert.NotContains(w, all, "\nforged")
	})
}

func TestMigrationRunsUnderALock(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, applock.WithAppLock(w.db, "migrate", func(tx *gorm.DB) error {
			defer func() { assert.True(w, w.busy("migrate")) }()
			return tx.AutoMigrate(&counter{}, &note{}, &stock{})
		}))
		assert.True(w, w.rival.Migrator().HasTable(&stock{}))
	})
}

func TestReadOnlyMySQLServerIsRefused(t *testing.T) {
	t.Parallel()
	w := newWorld(t, testdb.NewPrivate(t, testdb.MySQL))
	require.NoError(t, w.db.Exec("SET GLOBAL read_only = ON").Error)
	assert.ErrorIs(t, applock.WithAppLock(w.db, "a", w.mustNotRun), applock.ErrUnsupported)
}

// Aurora's readers have this setting, and read_only off.
func TestMySQLServerWithReadOnlyInnoDBIsRefused(t *testing.T) {
	t.Parallel()
	d := testdb.NewPrivate(t, testdb.MySQL)
	d.Reconfigure(t, "--innodb-read-only")
	w := newWorld(t, d)
	assert.ErrorIs(t, applock.WithAppLock(w.db, "a", w.mustNotRun), applock.ErrUnsupported)
}
