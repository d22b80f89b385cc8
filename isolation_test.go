package applock_test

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
)

// onPostgres runs a test directly and through PgBouncer.
func onPostgres(t *testing.T, test func(*world)) {
	each(t, test, testdb.Postgres)
	t.Run("pgbouncer", func(t *testing.T) {
		t.Parallel()
		test(newWorld(t, testdb.New(t, testdb.Postgres).Bounced(t)))
	})
}

var repeatableRead = applock.Isolation(sql.LevelRepeatableRead)

func (w *world) levelOf(tx *gorm.DB) (level string) {
	assert.NoError(w, tx.Raw("SHOW transaction_isolation").Scan(&level).Error)
	return level
}

func (w *world) advisoryLocks() (n int) {
	require.NoError(w, w.rival.Raw("SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database "+
		"WHERE locktype = 'advisory' AND datname = current_database()").Scan(&n).Error)
	return n
}

func TestSnapshotComesAfterTheGrant(t *testing.T) {
	onPostgres(t, func(w *world) {
		w.createCounter()
		for want, level := range map[string]sql.IsolationLevel{"repeatable read": sql.LevelRepeatableRead, "serializable": sql.LevelSerializable} {
			before := w.total()
			inParallel(4, func(worker int) {
				names := [][]string{{"counter"}, {"z", "counter", "a"}}[worker/2]
				for range 25 {
					assert.NoError(w, applock.WithAppLocks([]*gorm.DB{w.db, w.rival}[worker%2], names, func(tx *gorm.DB) error {
						assert.Equal(w, want, w.levelOf(tx))
						return increment(tx)
					}, applock.Isolation(level), applock.Also("tenant", applock.Shared)))
				}
			})
			assert.Equal(w, 100, w.total()-before)
			assert.Zero(w, w.advisoryLocks())
		}
	})
}

func TestSharedWaiterAtRepeatableReadSeesTheHoldersCommit(t *testing.T) {
	onPostgres(t, func(w *world) {
		w.createCounter()
		var events recorder
		var waiter <-chan error
		require.NoError(w, applock.WithAppLock(w.rival, "a", func(tx *gorm.DB) error {
			waiter = start(func() error {
				return applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
					var c counter
					assert.NoError(w, tx.Take(&c).Error)
					assert.Equal(w, 1, c.Total)
					assert.Equal(w, []bool{true, false}, []bool{w.busy("a"), w.busy("a", applock.Shared)})
					assert.NoError(w, applock.Acquire(tx, []string{"a"}, applock.Shared), "a name from the start stays safe")
					assert.ErrorIs(w, applock.Acquire(tx, []string{"b"}), applock.ErrStaleSnapshot)
					return nil
				}, applock.Shared, repeatableRead, applock.Observe(&events))
			})
			w.awaitServerWaiters(1)
			return increment(tx)
		}))
		require.NoError(w, <-waiter)
		assert.Equal(w, applock.OutcomeGrantedAfterWait, events.of(applock.EventResult)[0].Outcome)
	})
}

func TestDefaultLevelOfRepeatableReadCostsNoFurtherRoundTrip(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		w.createModels()
		w.DSN, w.Wrap = w.DSN+"&default_transaction_isolation=serializable", nil
		w, proxy := w.proxied()
		other := w.pool()
		inParallel(4, func(worker int) {
			for range 10 {
				assert.NoError(w, applock.WithAppLock([]*gorm.DB{w.db, other}[worker%2], "a", increment))
			}
		})
		assert.Equal(w, 40, w.total())
		require.NoError(w, applock.Check(w.db))
		l := line{ID: 1}
		require.NoError(w, applock.WithRecordLock(w.db, &l, func(tx *gorm.DB) error {
			assert.Equal(w, "serializable", w.levelOf(tx))
			return tx.Save(&l).Error
		}))
		for _, opts := range [][]applock.Option{nil, {repeatableRead}} {
			assert.EqualValues(w, 3, roundTrips(w, proxy, func() error { return applock.WithAppLocks(w.db, numbered(3), nothing, opts...) }), "BEGIN, lock, COMMIT")
		}
	}, testdb.Postgres)
}

func TestRefusalAtRepeatableReadLeavesNoLock(t *testing.T) {
	onPostgres(t, func(w *world) {
		release := w.hold(w.rival, "b")
		for _, timeout := range []time.Duration{0, brief} {
			err := applock.WithAppLocks(w.db, []string{"a", "b", "c"}, w.mustNotRun, repeatableRead, applock.Timeout(timeout))
			assert.ErrorIs(w, err, applock.ErrTimeout)
			assert.ErrorContains(w, err, `"b"`)
			assert.Equal(w, 1, w.advisoryLocks())
		}
		ctx, cancel := context.WithCancel(w.Context())
		waiter := start(func() error {
			return applock.WithAppLocks(w.db.WithContext(ctx), []string{"a", "b"}, w.mustNotRun, repeatableRead)
		})
		w.awaitServerWaiters(1)
		cancel()
		assert.ErrorIs(w, <-waiter, applock.ErrCanceled)
		release()
		w.await("no lock", func() bool { return w.advisoryLocks() == 0 })
	})
}

// allowShadowing lets functions in the schema public take the place of the server's own.
func (w *world) allowShadowing() (admin *gorm.DB) {
	admin = w.Open(w)
	require.NoError(w, admin.Exec("CREATE SEQUENCE calls").Error)
	require.NoError(w, admin.Exec("ALTER DATABASE "+admin.Migrator().CurrentDatabase()+" SET search_path = public, pg_catalog").Error)
	require.NoError(w, admin.Exec("SET search_path = public, pg_catalog; "+
		"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()").Error)
	w.db, w.rival = w.pool(), w.pool()
	return admin
}

// Each function that the restart calls is shadowed by one that does its work and then fails or
// waits, as the request does when it is interrupted there.
func TestInterruptionAtEachStepOfRepeatableReadLeavesNoLock(t *testing.T) {
	onPostgres(t, func(w *world) {
		admin := w.allowShadowing()
		for _, function := range []string{"pg_try_advisory_xact_lock", "pg_advisory_lock", "pg_advisory_xact_lock", "pg_advisory_unlock"} {
			for _, interruption := range []string{"RAISE query_canceled", "RAISE out_of_memory", "PERFORM pg_catalog.pg_advisory_xact_lock(-434184930257367911)"} {
				release := w.hold(w.rival, "invoice:481")
				require.NoError(w, admin.Exec("ALTER SEQUENCE calls RESTART; CREATE FUNCTION public."+function+"(key bigint) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN "+
					"PERFORM pg_catalog."+function+"(key); IF nextval('calls') = 1 THEN "+interruption+"; END IF; RETURN true; END $$").Error)
				ctx, cancel := context.WithCancel(w.Context())
				done := start(func() error {
					return applock.WithAppLocks(w.db.WithContext(ctx), []string{"a", "b"}, w.mustNotRun, repeatableRead)
				})
				if strings.HasPrefix(interruption, "PERFORM") {
					w.awaitServerWaiters(1)
					cancel()
				}
				assert.Error(w, <-done, "%s, %s", function, interruption)
				cancel()
				release()
				w.await("no lock after "+function+", "+interruption, func() bool { return w.advisoryLocks() == 0 })
				require.NoError(w, admin.Exec("DROP FUNCTION public."+function).Error)
			}
		}
	})
}

func TestCallersTransactionAtRepeatableReadIsRefused(t *testing.T) {
	each(t, func(w *world) {
		tx := w.begin(w.db, &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), applock.ErrStaleSnapshot)
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a", "b"}), applock.ErrStaleSnapshot)
		assert.False(w, w.busy("a"))
		assert.NoError(w, applock.WithAppLock(tx, "a", func(tx *gorm.DB) error {
			return applock.Acquire(tx, []string{"b", "c"})
		}, applock.AllowStaleSnapshot()))
	}, testdb.Postgres)
}

func TestFailedCleanUpOfRepeatableReadLeavesNoLock(t *testing.T) {
	onPostgres(t, func(w *world) {
		admin := w.allowShadowing()
		// The first call is the request's, the second the clean-up's.
		for _, second := range []string{"RAISE query_canceled", "RAISE out_of_memory"} {
			require.NoError(w, admin.Exec("ALTER SEQUENCE calls RESTART; CREATE OR REPLACE FUNCTION public.pg_advisory_unlock(key bigint) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN "+
				"CASE nextval('calls') WHEN 1 THEN RAISE out_of_memory; WHEN 2 THEN "+second+"; ELSE RETURN pg_catalog.pg_advisory_unlock(key); END CASE; END $$").Error)
			assert.Error(w, applock.WithAppLock(w.db, "a", w.mustNotRun, repeatableRead))
			w.await("no lock after "+second, func() bool { return w.advisoryLocks() == 0 })
		}
	})
}

// panicsAt is a logger that panics at the statements that contain a text.
type panicsAt struct {
	logger.Interface
	text string
}

func (l panicsAt) Trace(_ context.Context, _ time.Time, statement func() (string, int64), _ error) {
	if text, _ := statement(); strings.Contains(text, l.text) {
		panic(errBoom)
	}
}

func TestLoggerThatPanicsAtAFailedRestartLeavesNoLock(t *testing.T) {
	onPostgres(t, func(w *world) {
		require.NoError(w, w.allowShadowing().Exec("CREATE FUNCTION public.pg_advisory_xact_lock(key bigint) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN RAISE out_of_memory; END $$").Error)
		db := w.configured(&gorm.Config{Logger: panicsAt{logger.Discard, "COMMIT AND CHAIN"}})
		assert.PanicsWithValue(w, errBoom, func() { _ = applock.WithAppLock(db, "a", w.mustNotRun, repeatableRead) })
		w.await("no lock", func() bool { return w.advisoryLocks() == 0 })
	})
}

func TestAllowStaleSnapshotKeepsTheFirstTransaction(t *testing.T) {
	each(t, func(w *world) {
		db := w.configured(&gorm.Config{Logger: panicsAt{logger.Discard, "COMMIT AND CHAIN"}}, repeatableRead, applock.AllowStaleSnapshot())
		assert.NotPanics(w, func() {
			assert.NoError(w, applock.WithAppLock(db, "a", nothing))
			assert.NoError(w, applock.WithAppLock(db, "a", nothing, applock.Slots(2)))
		})
	}, testdb.Postgres)
}

func TestNameFromTheStartIsNotGrantedAgainAfterAFailure(t *testing.T) {
	each(t, func(w *world) {
		assert.Error(w, applock.WithAppLock(w.db.Session(&gorm.Session{DisableNestedTransaction: true}), "a", func(tx *gorm.DB) error {
			require.Error(w, tx.Exec("SELECT 1 / 0").Error)
			w.hold(w.rival, "a") // the failure has freed it
			return applock.WithAppLock(tx, "a", w.mustNotRun)
		}))
	}, testdb.Postgres)
}

// Before version 17, PostgreSQL refuses a try for a mode that the session does not hold yet while
// another session waits, even if it holds a stronger one.
func TestNameFromTheStartIsGrantedInAWeakerModeAheadOfWaiters(t *testing.T) {
	each(t, func(w *world) {
		var waiter <-chan error
		assert.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			waiter = start(func() error { return applock.WithAppLock(w.rival, "a", nothing) })
			w.awaitServerWaiters(1)
			return applock.WithAppLock(tx, "a", nothing, applock.Shared, noWait)
		}))
		assert.NoError(w, <-waiter)
	}, testdb.Postgres)
}
