package applock_test

import (
	"context"
	"database/sql"
	"errors"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// conformance is the contract. Each method runs on every engine, in a database of its own,
// and skips only what the engine lacks.
type conformance struct{}

func TestConformance(t *testing.T) {
	t.Parallel()
	suite := reflect.ValueOf(conformance{})
	for i := range suite.NumMethod() {
		test := suite.Method(i).Interface().(func(*world))
		t.Run(suite.Type().Method(i).Name, func(t *testing.T) {
			each(t, test)
			t.Run("pgbouncer", func(t *testing.T) {
				t.Parallel()
				test(newWorld(t, testdb.New(t, testdb.Postgres).Bounced(t)))
			})
			t.Run("connector", func(t *testing.T) { eachWithConnector(t, test) })
			t.Run("connector-pgbouncer", func(t *testing.T) {
				t.Parallel()
				d := testdb.New(t, testdb.Postgres).Bounced(t)
				d.Wrap = applock.Connector
				test(newWorld(t, d))
			})
			t.Run("connector-prepared", func(t *testing.T) {
				eachWithConnector(t, func(w *world) {
					w.db = w.configured(&gorm.Config{PrepareStmt: true})
					test(w)
				})
			})
		})
	}
}

func (conformance) HolderMakesRivalTimeOut(w *world) {
	w.hold(w.rival, "invoice:481")
	for _, timeout := range []time.Duration{0, time.Nanosecond, brief} {
		err := applock.Wrap(w.db).WithAppLock("invoice:481", w.mustNotRun, applock.Timeout(timeout))
		require.ErrorIs(w, err, applock.ErrTimeout)
		var refusal *applock.Error
		require.ErrorAs(w, err, &refusal)
		assert.GreaterOrEqual(w, refusal.Waited, timeout)
		assert.Equal(w, "invoice:481", refusal.Resource)
		assert.Equal(w, applock.Exclusive, refusal.Mode)
		assert.Equal(w, -1, refusal.Code)
		if timeout == 0 {
			assert.Equal(w, applock.StageServer, refusal.Stage)
		}
	}
}

func (conformance) RollbackHandsOver(w *world) {
	w.createCounter()
	var waiter <-chan error
	err := applock.WithAppLock(w.rival, "counter", func(tx *gorm.DB) error {
		require.NoError(w, increment(tx))
		waiter = start(func() error { return applock.WithAppLock(w.db, "counter", increment, applock.Timeout(applock.Forever)) })
		w.awaitWaiters(w.db, "counter", 1)
		return errBoom
	})
	assert.Same(w, errBoom, err)
	require.NoError(w, <-waiter)
	assert.Equal(w, 1, w.total())
}

func (conformance) NoUpdateIsLostAtAnyIsolation(w *world) {
	w.createCounter()
	levels := []sql.IsolationLevel{sql.LevelDefault, sql.LevelReadUncommitted, sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable}
	if w.Engine == testdb.SQLServer && !w.Babelfish {
		require.NoError(w, w.db.Exec("ALTER DATABASE CURRENT SET ALLOW_SNAPSHOT_ISOLATION ON").Error)
		levels = append(levels, sql.LevelSnapshot)
	}
	if w.Babelfish {
		levels = levels[:3] // its higher levels are PostgreSQL's snapshots, and off by default
	}
	for _, level := range levels {
		before := w.total()
		inParallel(4, func(worker int) {
			for range 5 {
				assert.NoError(w, applock.WithAppLock([]*gorm.DB{w.db, w.rival}[worker%2], "counter", increment, applock.Isolation(level)))
			}
		})
		assert.Equal(w, 4*5, w.total()-before, level)
	}
}

func (conformance) OnlyTheSameNameConflicts(w *world) {
	w.needsDistinctNames()
	long := func(n int, last string) string { return strings.Repeat("a", n-1) + last }
	for _, pair := range [][2]string{
		{"invoice:1", "invoice:2"}, {"invoice:1", "Invoice:1"}, {"a", "a "}, {"é", "e\u0301"},
		{`it's "x"; --`, `it's "y"; --`}, {"@Resource=?", "@p1 ? $1"}, {"🔒", "🔑"}, {"a|b~!", "a~!b|"}, {"a|", "a~!"},
		{long(64, "x"), long(64, "y")}, {long(65, "x"), long(65, "y")}, {long(255, "x"), long(255, "y")},
		{long(256, "x"), long(256, "y")}, {long(255, "a"), long(256, "a")}, {long(4096, "x"), long(4096, "y")},
	} {
		require.NoError(w, applock.WithAppLock(w.db, pair[0], func(*gorm.DB) error {
			assert.True(w, w.busy(pair[0]), "%.70q", pair[0])
			assert.False(w, w.busy(pair[1]), "%.70q", pair[1])
			return nil
		}))
	}
}

func (conformance) HeldAnswersByName(w *world) {
	for _, name := range []string{"invoice:1", `'"@?|~ 🔒`, strings.Repeat("x", 300)} {
		require.NoError(w, applock.WithAppLock(w.db, name, func(tx *gorm.DB) error {
			assert.Equal(w, applock.Exclusive, w.held(tx, name))
			assert.Equal(w, applock.NoLock, w.held(tx, name+"2"))
			return nil
		}))
	}
	_, err := applock.Held(w.db, "invoice:1")
	assert.ErrorIs(w, err, applock.ErrNoTransaction)
}

func (conformance) DatabasesDoNotConflict(w *world) {
	w.hold(w.db, "invoice:1")
	other := newWorld(w.T, testdb.New(w, w.Engine))
	w.skipOnBabelfish("keeps all T-SQL databases in one lock space")
	assert.False(w, other.busy("invoice:1"))
}

func (conformance) PrincipalsDoNotConflict(w *world) {
	w.needsDistinctNames()
	w.skipOnBabelfish("ignores the principal")
	w.hold(w.db, "invoice:1", applock.Principal("dbo"))
	assert.False(w, w.busy("invoice:1"))
	assert.True(w, w.busy("invoice:1", applock.Principal("dbo")))
}

func (conformance) ModeTable(w *world) {
	const is, s, u, ix, x = applock.IntentShared, applock.Shared, applock.Update, applock.IntentExclusive, applock.Exclusive
	compatible := map[testdb.Engine][][2]applock.Mode{
		testdb.SQLServer: {{is, is}, {is, s}, {is, u}, {is, ix}, {s, s}, {s, u}, {ix, ix}},
		testdb.Postgres:  {{is, is}, {is, s}, {s, s}},
	}[w.Engine]
	for _, held := range []applock.Mode{is, s, u, ix, x} {
		release := w.hold(w.db, "table", held)
		for _, wanted := range []applock.Mode{is, s, u, ix, x} {
			admits := slices.Contains(compatible, [2]applock.Mode{held, wanted}) || slices.Contains(compatible, [2]applock.Mode{wanted, held})
			assert.Equal(w, !admits, w.busy("table", wanted), "%s held, %s wanted by another pool", held, wanted)
			assert.Equal(w, admits, applock.WithAppLock(w.db, "table", nothing, wanted, noWait) == nil, "%s held, %s wanted by the same pool", held, wanted)
		}
		release()
	}
}

func (conformance) TwoModesOfOneNameCombine(w *world) {
	for _, c := range [][3]applock.Mode{
		{applock.Shared, applock.Update, applock.Update},
		{applock.IntentShared, applock.Shared, applock.Shared},
		{applock.Shared, applock.IntentExclusive, applock.Exclusive},
	} {
		var events recorder
		require.NoError(w, applock.WithAppLock(w.db, "a", nothing, c[0], applock.Also("a", c[1]), applock.Observe(&events)))
		assert.Equal(w, []applock.Claim{{Resource: "a", Mode: c[2]}}, events.of(applock.EventResult)[0].Locks)
	}
}

func (conformance) UpgradeStaysUntilTheLastRelease(w *world) {
	tx := w.begin(w.db)
	require.NoError(w, applock.Acquire(tx, []string{"a"}, applock.Shared))
	require.NoError(w, applock.Acquire(tx, []string{"a"}, applock.Exclusive))
	if err := applock.Release(tx, "a"); w.Engine == testdb.SQLServer {
		require.NoError(w, err)
		w.skipOnBabelfish("weakens the mode on a release")
	} else {
		require.ErrorIs(w, err, applock.ErrUnsupported)
	}
	assert.Equal(w, applock.Exclusive, w.held(tx, "a"))
	assert.True(w, w.busy("a", applock.Shared))
}

func (conformance) ReleaseIsCounted(w *world) {
	w.skipOn("locks last to the end", testdb.SQLite, testdb.Postgres, testdb.MySQL)
	require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
		require.NoError(w, applock.Acquire(tx, []string{"a", "b"}))
		require.NoError(w, applock.Acquire(tx, []string{"b"}))
		require.NoError(w, applock.Release(tx, "b"))
		assert.True(w, w.busy("b"))
		require.NoError(w, applock.Release(tx, "b"))
		assert.False(w, w.busy("b"))

		require.NoError(w, applock.Release(tx, "a"))
		assert.ErrorIs(w, applock.Release(tx, "a"), applock.ErrNotHeld, "fn's own lock stays")
		assert.True(w, w.busy("a"))
		return nil
	}))
}

func (conformance) DeadlockRollsBackAndRetryRecovers(w *world) {
	w.needsDistinctNames()
	w.createCounter()
	cross := func(opts ...applock.Option) (errs [2]error) {
		var holding sync.WaitGroup
		holding.Add(2)
		inParallel(2, func(i int) {
			meet := sync.OnceFunc(func() {
				holding.Done()
				holding.Wait()
			})
			errs[i] = applock.WithAppLock([]*gorm.DB{w.db, w.rival}[i], "ab"[i:i+1], func(tx *gorm.DB) error {
				meet()
				if err := applock.Acquire(tx, []string{"ba"[i : i+1]}); err != nil {
					return err
				}
				return increment(tx)
			}, opts...)
		})
		return errs
	}
	errs := cross()
	assert.ErrorIs(w, errors.Join(errs[:]...), applock.ErrDeadlock)
	assert.True(w, errs[0] == nil || errs[1] == nil, "one of them wins")
	assert.Equal(w, 1, w.total())

	var events recorder
	assert.Equal(w, [2]error{}, cross(applock.Retry(20), applock.Observe(&events)))
	assert.Equal(w, 3, w.total())
	assert.ErrorIs(w, events.of(applock.EventRetry)[0].Err, applock.ErrDeadlock)
}

func (conformance) OppositeOrdersDoNotDeadlock(w *world) {
	w.createCounter()
	inParallel(4, func(worker int) {
		resources := [][]string{{"c", "b", "a", "c"}, {"a", "b", "c"}}[worker%2]
		given := slices.Clone(resources)
		for range 10 {
			assert.NoError(w, applock.WithAppLocks([]*gorm.DB{w.db, w.rival}[worker%2], resources, increment))
		}
		assert.Equal(w, given, resources)
	})
	assert.Equal(w, 40, w.total())
}

func (conformance) RequestIsAllOrNone(w *world) {
	w.needsDistinctNames()
	w.createCounter()
	w.hold(w.pool(), "c")
	for _, timeout := range []applock.Option{noWait, applock.Timeout(brief)} {
		tx := w.begin(w.db)
		require.NoError(w, applock.Acquire(tx, []string{"a"}))
		var refusal *applock.Error
		require.ErrorAs(w, applock.Acquire(tx, []string{"d", "c", "b", "a"}, timeout), &refusal)
		assert.ErrorIs(w, refusal, applock.ErrTimeout)
		assert.Equal(w, "c", refusal.Resource)
		assert.ErrorIs(w, applock.Acquire(tx, []string{"c"}, timeout), applock.ErrTimeout)
		assert.Equal(w, []bool{true, false, false}, []bool{w.busy("a"), w.busy("b"), w.busy("d")})
		require.NoError(w, increment(tx), "the transaction is still usable")
		require.NoError(w, tx.Commit().Error)

		assert.ErrorIs(w, applock.WithAppLocks(w.db, []string{"b", "c"}, w.mustNotRun, timeout), applock.ErrTimeout)
		assert.False(w, w.busy("a") || w.busy("b"))
	}
	assert.Equal(w, 2, w.total())
}

func (conformance) MaxLocksCountsTheTransaction(w *world) {
	assert.ErrorIs(w, applock.WithAppLocks(w.db, numbered(100_000), w.mustNotRun), applock.ErrTooManyLocks)
	require.NoError(w, applock.WithAppLocks(w.db, numbered(1000), func(tx *gorm.DB) error {
		assert.True(w, w.busy("n:0") && w.busy("n:999"))
		assert.NoError(w, applock.Acquire(tx, []string{"n:5"}))
		assert.ErrorIs(w, applock.Acquire(tx, []string{"z"}), applock.ErrTooManyLocks)
		return nil
	}))
	assert.False(w, w.busy("n:0") || w.busy("n:999"))
}

func (conformance) CallersTransactionKeepsTheLockToItsEnd(w *world) {
	w.createCounter()
	for _, end := range []func(*gorm.DB) *gorm.DB{(*gorm.DB).Commit, (*gorm.DB).Rollback} {
		tx := w.begin(w.db)
		require.NoError(w, applock.WithAppLock(tx, "a", increment))
		assert.True(w, w.busy("a"))
		require.NoError(w, end(tx).Error)
		assert.False(w, w.busy("a"))
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), applock.ErrNoTransaction)
	}
	assert.Equal(w, 1, w.total())
}

func (conformance) CallersCancelledTransactionFreesTheLock(w *world) {
	ctx, cancel := context.WithCancel(w.Context())
	require.NoError(w, applock.Acquire(w.db.WithContext(ctx).Begin(), []string{"a"}))
	assert.True(w, w.busy("a"))
	cancel()
	w.awaitFree("a")
}

func (conformance) NestedCallRollsBackAloneAndKeepsItsLock(w *world) {
	w.createCounter()
	require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
		require.NoError(w, increment(tx))
		assert.Same(w, errBoom, applock.WithAppLock(tx, "b", func(tx *gorm.DB) error {
			require.NoError(w, increment(tx))
			return errBoom
		}))
		ctx, cancel := context.WithCancel(w.Context())
		defer cancel()
		assert.ErrorIs(w, applock.WithAppLock(tx.WithContext(ctx), "c", func(tx *gorm.DB) error {
			defer cancel()
			return increment(tx)
		}), context.Canceled)
		assert.True(w, w.busy("b") && w.busy("c"))
		return nil
	}))
	assert.Equal(w, 1, w.total())
}

func (conformance) NameFreedBySavepointIsTakenAgain(w *world) {
	require.NoError(w, w.db.Transaction(func(tx *gorm.DB) error {
		assert.Same(w, errBoom, tx.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			return errBoom
		}))
		require.NoError(w, applock.Acquire(tx, []string{"a"}))
		assert.True(w, w.busy("a"))
		return nil
	}))
	assert.False(w, w.busy("a"))
}

func (conformance) PanicAndGoexitLeaveNothing(w *world) {
	w.createCounter()
	for want, leave := range exits {
		got := endingOf(func() {
			_ = applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
				assert.NoError(w, increment(tx))
				leave()
				return nil
			})
		})
		assert.Equal(w, want, got)
		assert.False(w, w.busy("a"))
		assert.Zero(w, sqlDB(w, w.db).Stats().InUse)
		assert.NoError(w, applock.WithAppLock(w.db, "a", nothing, noWait), "the slot is free")
	}
	assert.Zero(w, w.total())
}

func (conformance) CancellationKeepsTheLockUnderFnAndCommitsNothing(w *world) {
	w.createCounter()
	ctx, cancel := context.WithCancel(w.Context())
	defer cancel()
	err := applock.WithAppLock(w.db.WithContext(ctx), "a", func(tx *gorm.DB) error {
		require.NoError(w, increment(tx))
		cancel()
		assert.ErrorIs(w, applock.WithAppLock(w.rival, "a", w.mustNotRun, applock.Timeout(brief)), applock.ErrTimeout)
		return nil
	})
	assert.ErrorIs(w, err, applock.ErrCanceled)
	assert.ErrorIs(w, err, context.Canceled)
	assert.Zero(w, w.total())
	assert.False(w, w.busy("a"))
	assert.ErrorIs(w, applock.WithAppLock(w.db.WithContext(ctx), "a", w.mustNotRun), context.Canceled)
}

func (conformance) CancelledWaiterLeavesTheServer(w *world) {
	w.skipOnBabelfish("does not interrupt a wait")
	release := w.hold(w.rival, "a")
	ctx, cancel := context.WithCancel(w.Context())
	defer cancel()
	waiter := start(func() error {
		return applock.WithAppLock(w.db.WithContext(ctx), "a", w.mustNotRun, applock.Timeout(applock.Forever))
	})
	w.awaitWaiters(w.db, "a", 1)
	if w.Engine != testdb.SQLite {
		w.awaitServerWaiters(1)
	}
	cancel()
	err := <-waiter
	assert.ErrorIs(w, err, applock.ErrCanceled)
	assert.ErrorIs(w, err, context.Canceled)
	if w.Engine != testdb.SQLite {
		w.awaitServerWaiters(0)
	}
	release()
	assert.False(w, w.busy("a"))
}

func (conformance) DeadlineEndsTheWait(w *world) {
	w.hold(w.rival, "a")
	ctx, cancel := context.WithTimeout(w.Context(), 4*brief)
	defer cancel()
	err := applock.WithAppLock(w.db.WithContext(ctx), "a", w.mustNotRun, applock.Retry(3))
	assert.ErrorIs(w, err, applock.ErrCanceled)
	assert.ErrorIs(w, err, context.DeadlineExceeded)
	assert.NotErrorIs(w, err, applock.ErrTimeout)
}

func (conformance) RetryOutlastsAHolder(w *world) {
	release := w.hold(w.rival, "a")
	var events recorder
	assert.ErrorIs(w, applock.WithAppLock(w.db, "a", w.mustNotRun, noWait, applock.Retry(2), applock.Observe(&events)), applock.ErrTimeout)
	assert.Len(w, events.of(applock.EventResult), 3)

	tx := w.begin(w.db)
	assert.ErrorIs(w, applock.WithAppLock(tx, "a", w.mustNotRun, noWait, applock.Retry(2), applock.Observe(&events)), applock.ErrTimeout)
	assert.Len(w, events.of(applock.EventRetry), 2, "a caller's transaction is not retried")
	require.NoError(w, tx.Rollback().Error)

	done := start(func() error {
		return applock.WithAppLock(w.db, "a", nothing, noWait, applock.Retry(100), applock.Observe(&events))
	})
	w.await("a retry", func() bool { return len(events.of(applock.EventRetry)) > 2 })
	release()
	assert.NoError(w, <-done)
}

func (conformance) OrderIsReportedOrEnforced(w *world) {
	var events recorder
	disorderly := func(want error) func(tx *gorm.DB) error {
		return func(tx *gorm.DB) error {
			assert.NoError(w, applock.Acquire(tx, []string{"b", "c"}, applock.Shared))
			assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), want, "a lower name")
			assert.ErrorIs(w, applock.Acquire(tx, []string{"c"}), want, "an upgrade")
			return nil
		}
	}
	require.NoError(w, applock.WithAppLock(w.db, "b", disorderly(nil), applock.Observe(&events)))
	assert.Len(w, events.of(applock.EventOrder), 2)
	require.NoError(w, applock.WithAppLock(w.db, "b", disorderly(applock.ErrLockOrder), applock.StrictOrder()))
}

func (conformance) ObserverSeesWaitsAndHolds(w *world) {
	var events recorder
	db := w.pool(applock.Observe(&events))
	require.NoError(w, applock.WithAppLock(db, "a", nothing))
	for _, resources := range [][]string{{"a"}, {"A", "a"}} {
		release := w.hold(w.rival, "a")
		waiter := start(func() error { return applock.WithAppLocks(db, resources, nothing) })
		w.awaitWaiters(db, "a", 1)
		if w.Engine != testdb.SQLite {
			w.awaitServerWaiters(1)
		}
		release()
		require.NoError(w, <-waiter)
	}
	require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return applock.Acquire(tx, []string{"a"}) }))

	results := events.of(applock.EventResult)
	require.Len(w, results, 4)
	assert.Len(w, events.of(applock.EventWait), 4)
	assert.Equal(w, applock.OutcomeGranted, results[0].Outcome)
	if w.Engine == testdb.Postgres || (w.Engine == testdb.SQLServer && !w.Babelfish) {
		assert.Equal(w, applock.OutcomeGrantedAfterWait, results[1].Outcome)
		assert.Equal(w, applock.OutcomeGrantedAfterWait, results[2].Outcome)
	}
	w.await("every hold's end", func() bool { return len(events.of(applock.EventEnd)) == 4 })
	for i, hold := range events.of(applock.EventHold) {
		assert.Equal(w, hold.Holder, events.of(applock.EventEnd)[i].Holder)
	}
}
