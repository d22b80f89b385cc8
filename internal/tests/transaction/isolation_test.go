package transaction_test

import (
	"context"
	"database/sql"
	"strings"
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

// onPostgres runs a test directly and through PgBouncer.
func onPostgres(t *testing.T, test func(*world.World)) {
	world.Each(t, test, testdb.Postgres)
	t.Run("pgbouncer", func(t *testing.T) {
		t.Parallel()
		test(world.New(t, testdb.New(t, testdb.Postgres).Bounced(t)))
	})
}

func levelOf(w *world.World, tx *gorm.DB) (level string) {
	assert.NoError(w, tx.Raw("SHOW transaction_isolation").Scan(&level).Error)
	return level
}

func advisoryLocks(w *world.World) (n int) {
	require.NoError(w, w.Rival.Raw("SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database "+
		"WHERE locktype = 'advisory' AND datname = current_database()").Scan(&n).Error)
	return n
}

func TestSnapshotComesAfterTheGrant(t *testing.T) {
	onPostgres(t, func(w *world.World) {
		w.CreateCounter()
		for want, level := range map[string]sql.IsolationLevel{"repeatable read": sql.LevelRepeatableRead, "serializable": sql.LevelSerializable} {
			before := w.Total()
			world.InParallel(4, func(worker int) {
				names := [][]string{{"counter"}, {"z", "counter", "a"}}[worker/2]
				for range 25 {
					assert.NoError(w, applock.WithAppLocks([]*gorm.DB{w.DB, w.Rival}[worker%2], names, func(tx *gorm.DB) error {
						assert.Equal(w, want, levelOf(w, tx))
						return world.Increment(tx)
					}, applock.Isolation(level), applock.Also("tenant", applock.Shared)))
				}
			})
			assert.Equal(w, 100, w.Total()-before)
			assert.Zero(w, advisoryLocks(w))
		}
	})
}

func TestSharedWaiterAtRepeatableReadSeesTheHoldersCommit(t *testing.T) {
	onPostgres(t, func(w *world.World) {
		w.CreateCounter()
		var events world.Recorder
		var waiter <-chan error
		require.NoError(w, applock.WithAppLock(w.Rival, "a", func(tx *gorm.DB) error {
			waiter = world.Start(func() error {
				return applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
					var c world.Counter
					assert.NoError(w, tx.Take(&c).Error)
					assert.Equal(w, 1, c.Total)
					assert.Equal(w, []bool{true, false}, []bool{w.Busy("a"), w.Busy("a", applock.Shared)})
					assert.NoError(w, applock.Acquire(tx, []string{"a"}, applock.Shared), "a name from the start stays safe")
					assert.ErrorIs(w, applock.Acquire(tx, []string{"b"}), applock.ErrStaleSnapshot)
					return nil
				}, applock.Shared, world.RepeatableRead, applock.Observe(&events))
			})
			w.AwaitServerWaiters(1)
			return world.Increment(tx)
		}))
		require.NoError(w, <-waiter)
		assert.Equal(w, applock.OutcomeGrantedAfterWait, events.Of(applock.EventResult)[0].Outcome)
	})
}

func TestDefaultLevelOfRepeatableReadCostsNoFurtherRoundTrip(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		w.CreateModels()
		w.DSN, w.Wrap = w.DSN+"&default_transaction_isolation=serializable", nil
		w, proxy := w.BehindProxy()
		other := w.Pool()
		world.InParallel(4, func(worker int) {
			for range 10 {
				assert.NoError(w, applock.WithAppLock([]*gorm.DB{w.DB, other}[worker%2], "a", world.Increment))
			}
		})
		assert.Equal(w, 40, w.Total())
		require.NoError(w, applock.Check(w.DB))
		l := world.Line{ID: 1}
		require.NoError(w, applock.WithRecordLock(w.DB, &l, func(tx *gorm.DB) error {
			assert.Equal(w, "serializable", levelOf(w, tx))
			return tx.Save(&l).Error
		}))
		for _, opts := range [][]applock.Option{nil, {world.RepeatableRead}} {
			assert.EqualValues(w, 3, world.RoundTrips(w, proxy, func() error { return applock.WithAppLocks(w.DB, world.Numbered(3), world.Nothing, opts...) }), "BEGIN, lock, COMMIT")
		}
	}, testdb.Postgres)
}

func TestRefusalAtRepeatableReadLeavesNoLock(t *testing.T) {
	onPostgres(t, func(w *world.World) {
		release := w.Hold(w.Rival, "b")
		for _, timeout := range []time.Duration{0, world.Brief} {
			err := applock.WithAppLocks(w.DB, []string{"a", "b", "c"}, w.MustNotRun, world.RepeatableRead, applock.Timeout(timeout))
			assert.ErrorIs(w, err, applock.ErrTimeout)
			assert.ErrorContains(w, err, `"b"`)
			assert.Equal(w, 1, advisoryLocks(w))
		}
		ctx, cancel := context.WithCancel(w.Context())
		waiter := world.Start(func() error {
			return applock.WithAppLocks(w.DB.WithContext(ctx), []string{"a", "b"}, w.MustNotRun, world.RepeatableRead)
		})
		w.AwaitServerWaiters(1)
		cancel()
		assert.ErrorIs(w, <-waiter, applock.ErrCanceled)
		release()
		w.Await("no lock", func() bool { return advisoryLocks(w) == 0 })
	})
}

// allowShadowing lets functions in the schema public take the place of the server's own.
func allowShadowing(w *world.World) (admin *gorm.DB) {
	admin = w.Open(w)
	require.NoError(w, admin.Exec("CREATE SEQUENCE calls").Error)
	require.NoError(w, admin.Exec("ALTER DATABASE "+admin.Migrator().CurrentDatabase()+" SET search_path = public, pg_catalog").Error)
	require.NoError(w, admin.Exec("SET search_path = public, pg_catalog").Error)
	w.Await("the end of the sessions that have the old path", func() bool {
		ended := admin.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()")
		return assert.NoError(w, ended.Error) && ended.RowsAffected == 0
	})
	w.DB, w.Rival = w.Pool(), w.Pool()
	return admin
}

// Each function that the restart calls is shadowed by one that does its work and then fails or
// waits, as the request does when it is interrupted there.
func TestInterruptionAtEachStepOfRepeatableReadLeavesNoLock(t *testing.T) {
	onPostgres(t, func(w *world.World) {
		admin := allowShadowing(w)
		for _, function := range []string{"pg_try_advisory_xact_lock", "pg_advisory_lock", "pg_advisory_xact_lock", "pg_advisory_unlock"} {
			for _, interruption := range []string{"RAISE query_canceled", "RAISE out_of_memory", "PERFORM pg_catalog.pg_advisory_xact_lock(-434184930257367911)"} {
				release := w.Hold(w.Rival, "invoice:481")
				require.NoError(w, admin.Exec("ALTER SEQUENCE calls RESTART; CREATE FUNCTION public."+function+"(key bigint) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN "+
					"PERFORM pg_catalog."+function+"(key); IF nextval('calls') = 1 THEN "+interruption+"; END IF; RETURN true; END $$").Error)
				ctx, cancel := context.WithCancel(w.Context())
				done := world.Start(func() error {
					return applock.WithAppLocks(w.DB.WithContext(ctx), []string{"a", "b"}, w.MustNotRun, world.RepeatableRead)
				})
				if strings.HasPrefix(interruption, "PERFORM") {
					w.AwaitServerWaiters(1)
					cancel()
				}
				assert.Error(w, <-done, "%s, %s", function, interruption)
				cancel()
				release()
				w.Await("no lock after "+function+", "+interruption, func() bool { return advisoryLocks(w) == 0 })
				require.NoError(w, admin.Exec("DROP FUNCTION public."+function).Error)
			}
		}
	})
}

func TestCallersTransactionAtRepeatableReadIsRefused(t *testing.T) {
	world.Each(t, func(w *world.World) {
		tx := w.Begin(w.DB, &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), applock.ErrStaleSnapshot)
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a", "b"}), applock.ErrStaleSnapshot)
		assert.False(w, w.Busy("a"))
		assert.NoError(w, applock.WithAppLock(tx, "a", func(tx *gorm.DB) error {
			return applock.Acquire(tx, []string{"b", "c"})
		}, applock.AllowStaleSnapshot()))
	}, testdb.Postgres)
}

func TestFailedCleanUpOfRepeatableReadLeavesNoLock(t *testing.T) {
	onPostgres(t, func(w *world.World) {
		admin := allowShadowing(w)
		// The first call is the request's, the second the clean-up's.
		for _, second := range []string{"RAISE query_canceled", "RAISE out_of_memory"} {
			require.NoError(w, admin.Exec("ALTER SEQUENCE calls RESTART; CREATE OR REPLACE FUNCTION public.pg_advisory_unlock(key bigint) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN "+
				"CASE nextval('calls') WHEN 1 THEN RAISE out_of_memory; WHEN 2 THEN "+second+"; ELSE RETURN pg_catalog.pg_advisory_unlock(key); END CASE; END $$").Error)
			assert.Error(w, applock.WithAppLock(w.DB, "a", w.MustNotRun, world.RepeatableRead))
			w.Await("no lock after "+second, func() bool { return advisoryLocks(w) == 0 })
		}
	})
}

// panicsAt returns a logger that panics at the statements that match pattern.
func panicsAt(pattern string) logger.Interface {
	return world.AfterStatement(pattern, func() { panic(world.ErrBoom) })
}

func TestLoggerThatPanicsAtAFailedRestartLeavesNoLock(t *testing.T) {
	onPostgres(t, func(w *world.World) {
		require.NoError(w, allowShadowing(w).Exec("CREATE FUNCTION public.pg_advisory_xact_lock(key bigint) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN RAISE out_of_memory; END $$").Error)
		db := w.Configured(&gorm.Config{Logger: panicsAt("COMMIT AND CHAIN")})
		assert.PanicsWithValue(w, world.ErrBoom, func() { _ = applock.WithAppLock(db, "a", w.MustNotRun, world.RepeatableRead) })
		w.Await("no lock", func() bool { return advisoryLocks(w) == 0 })
	})
}

func TestAllowStaleSnapshotKeepsTheFirstTransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		db := w.Configured(&gorm.Config{Logger: panicsAt("COMMIT AND CHAIN")}, world.RepeatableRead, applock.AllowStaleSnapshot())
		assert.NotPanics(w, func() {
			assert.NoError(w, applock.WithAppLock(db, "a", world.Nothing))
			assert.NoError(w, applock.WithAppLock(db, "a", world.Nothing, applock.Slots(2)))
		})
	}, testdb.Postgres)
}

func TestNameFromTheStartIsNotGrantedAgainAfterAFailure(t *testing.T) {
	world.Each(t, func(w *world.World) {
		assert.Error(w, applock.WithAppLock(w.DB.Session(&gorm.Session{DisableNestedTransaction: true}), "a", func(tx *gorm.DB) error {
			require.Error(w, tx.Exec("SELECT 1 / 0").Error)
			w.Hold(w.Rival, "a") // the failure has freed it
			return applock.WithAppLock(tx, "a", w.MustNotRun)
		}))
	}, testdb.Postgres)
}

// Before version 17, PostgreSQL refuses a try for a mode that the session does not hold yet while
// another session waits, even if it holds a stronger one.
func TestNameFromTheStartIsGrantedInAWeakerModeAheadOfWaiters(t *testing.T) {
	world.Each(t, func(w *world.World) {
		var waiter <-chan error
		assert.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			waiter = world.Start(func() error { return applock.WithAppLock(w.Rival, "a", world.Nothing) })
			w.AwaitServerWaiters(1)
			return applock.WithAppLock(tx, "a", world.Nothing, applock.Shared, world.NoWait)
		}))
		assert.NoError(w, <-waiter)
	}, testdb.Postgres)
}
