package core_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestOptionThatACallIgnoresGetsOneWarning(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		serializable, heartbeat := applock.Isolation(sql.LevelSerializable), applock.Heartbeat(time.Minute)
		db, log := w.Logged(applock.Retry(1), heartbeat, applock.Isolation(sql.LevelReadCommitted))
		nested := func(opts ...applock.Option) error {
			return applock.WithAppLock(db, "a", func(tx *gorm.DB) error { return applock.WithAppLock(tx, "a", world.Nothing, opts...) })
		}
		require.NoError(w, nested(applock.Isolation(sql.LevelReadCommitted)))
		require.NoError(w, applock.WithSessionLock(db, "a", world.Idle, heartbeat, applock.Retry(1)))
		require.Empty(w, log.Lines(""), "defaults, and options that have their effect")
		for range 2 {
			require.NoError(w, nested(serializable))
			require.NoError(w, db.Scopes(applock.Lock("a", heartbeat)).Create(&world.Counter{ID: 2}).Error)
			require.NoError(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error { return tx.Delete(&world.Counter{ID: 2}).Error }, heartbeat))
			require.NoError(w, applock.WithSessionLock(db, "a", world.Idle, applock.StrictOrder()))
			require.NoError(w, applock.Lead(db, "a", world.Idle, applock.Timeout(time.Second)))
		}
		for _, option := range []string{"Isolation", "Heartbeat", "StrictOrder", "Timeout"} {
			assert.Len(w, log.Lines(option+" has no effect"), 1, option)
		}
		assert.Len(w, log.Lines(""), 4)
	}, testdb.Postgres)
}

func TestInspectAsFindsACallsOwnPrincipal(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Hold(w.Rival, "a", applock.Principal("acme"))
		infos, err := applock.Inspect(w.DB, "a")
		require.NoError(w, err)
		assert.Empty(w, infos)
		infos, err = applock.InspectAs(w.DB, "acme", "a")
		require.NoError(w, err)
		require.Len(w, infos, 1)
		assert.True(w, infos[0].Granted)
	}, testdb.Postgres, testdb.MySQL)
}

// lateTimer is a context whose deadline passes before its timer fires.
type lateTimer struct {
	context.Context
	deadline atomic.Pointer[time.Time]
}

func (c *lateTimer) Deadline() (time.Time, bool) { return *c.deadline.Load(), true }

// timingOut is a connector whose dial ends at the deadline.
type timingOut struct {
	driver.Connector
	ctx *lateTimer
	on  *atomic.Bool
}

func (c timingOut) Connect(ctx context.Context) (driver.Conn, error) {
	if !c.on.Load() {
		return c.Connector.Connect(ctx)
	}
	c.ctx.deadline.Store(world.Ptr(time.Now()))
	return nil, os.ErrDeadlineExceeded
}

func TestDeadlineDuringTheDialIsACancellation(t *testing.T) {
	world.Each(t, func(w *world.World) {
		ctx, on := &lateTimer{Context: w.Context()}, new(atomic.Bool)
		w.Wrap = func(c driver.Connector) driver.Connector { return timingOut{c, ctx, on} }
		db := w.Pool(applock.Timeout(applock.Forever)).WithContext(ctx)
		world.SQLDB(w, db).SetMaxIdleConns(0)
		on.Store(true)
		for _, call := range []func() error{
			func() error { return applock.WithAppLock(db, "a", w.MustNotRun) },
			func() error { return applock.WithSessionLock(db, "a", world.Idle) },
		} {
			ctx.deadline.Store(world.Ptr(time.Now().Add(time.Hour)))
			var refusal *applock.Error
			require.ErrorAs(w, call(), &refusal)
			assert.Equal(w, -2, refusal.Code)
			assert.ErrorIs(w, refusal, applock.ErrCanceled)
			assert.ErrorIs(w, refusal, context.DeadlineExceeded)
		}
	}, testdb.Postgres)
}

func TestNoSessionSettingMakesALockFailOpen(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Hold(w.Rival, "a")
		w.Hold(w.Rival, "s", applock.Slots(2))
		w.Hold(w.Rival, "s", applock.Slots(2))
		settings := []string{"sql_mode='ANSI,NO_BACKSLASH_ESCAPES,HIGH_NOT_PRECEDENCE'", "sql_mode='TRADITIONAL'", "sql_auto_is_null=1", "sql_select_limit=1", "sql_select_limit=0", "autocommit=0"}
		if w.MariaDB {
			settings = append(settings, "sql_mode=EMPTY_STRING_IS_NULL", "sql_mode=ORACLE", "sql_mode=MSSQL")
		}
		for _, setting := range settings {
			w.Sub(setting, func(w *world.World) {
				db := w.Pool(world.NoWait)
				world.SQLDB(w, db).SetMaxOpenConns(2)
				world.SQLDB(w, db).SetMaxIdleConns(2)
				for _, tx := range []*gorm.DB{w.Begin(db), w.Begin(db)} {
					require.NoError(w, tx.Exec("SET "+setting).Error)
					require.NoError(w, tx.Commit().Error)
				}
				assert.ErrorIs(w, applock.WithAppLock(db, "a", w.MustNotRun), applock.ErrTimeout)
				assert.ErrorIs(w, applock.WithAppLock(db, "s", w.MustNotRun, applock.Slots(2)), applock.ErrTimeout)
				assert.ErrorIs(w, applock.WithSessionLock(db, "a", func(context.Context) error { return w.MustNotRun(nil) }), applock.ErrTimeout)
				ran, err := applock.WithFreeLocks(db, []string{"a", "b", "c"}, 3, func(tx *gorm.DB, taken []string) error {
					assert.Equal(w, []string{"b", "c"}, taken)
					assert.Equal(w, []bool{true, true}, []bool{w.Busy("b"), w.Busy("c")})
					_, err := applock.WithFreeLocks(tx, []string{"a", "b"}, 2, func(_ *gorm.DB, taken []string) error {
						assert.Equal(w, []string{"b"}, taken)
						return nil
					})
					return err
				})
				assert.True(w, ran)
				assert.NoError(w, err)
				assert.Equal(w, []bool{false, false}, []bool{w.Busy("b"), w.Busy("c")})
				assert.NoError(w, applock.WithSessionLock(db, "b", world.Idle))
			})
		}
	}, testdb.MySQL)
}
