package core_test

import (
	"context"
	"database/sql"
	"errors"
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
	"github.com/gorm-applock/applock/internal/tests/world"
)

// conformance is the contract. Each method runs on every engine, in a database of its own,
// and skips only what the engine lacks.
type conformance struct{}

func TestConformance(t *testing.T) { world.Conformance(t, conformance{}) }

func (conformance) HolderMakesRivalTimeOut(w *world.World) {
	w.Hold(w.Rival, "invoice:481")
	for _, timeout := range []time.Duration{0, time.Nanosecond, world.Brief} {
		err := applock.Wrap(w.DB).WithAppLock("invoice:481", w.MustNotRun, applock.Timeout(timeout))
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

func (conformance) RollbackHandsOver(w *world.World) {
	w.CreateCounter()
	var waiter <-chan error
	err := applock.WithAppLock(w.Rival, "counter", func(tx *gorm.DB) error {
		require.NoError(w, world.Increment(tx))
		waiter = world.Start(func() error {
			return applock.WithAppLock(w.DB, "counter", world.Increment, applock.Timeout(applock.Forever))
		})
		w.AwaitWaiters(w.DB, "counter", 1)
		return world.ErrBoom
	})
	assert.Same(w, world.ErrBoom, err)
	require.NoError(w, <-waiter)
	assert.Equal(w, 1, w.Total())
}

func (conformance) NoUpdateIsLostAtAnyIsolation(w *world.World) {
	w.CreateCounter()
	levels := []sql.IsolationLevel{sql.LevelDefault, sql.LevelReadUncommitted, sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable}
	if w.Engine == testdb.SQLServer && !w.Babelfish {
		require.NoError(w, w.DB.Exec("ALTER DATABASE CURRENT SET ALLOW_SNAPSHOT_ISOLATION ON").Error)
		levels = append(levels, sql.LevelSnapshot)
	}
	if w.Babelfish {
		levels = levels[:3] // its higher levels are PostgreSQL's snapshots, and off by default
	}
	for _, level := range levels {
		before := w.Total()
		world.InParallel(4, func(worker int) {
			for range 5 {
				assert.NoError(w, applock.WithAppLock([]*gorm.DB{w.DB, w.Rival}[worker%2], "counter", world.Increment, applock.Isolation(level)))
			}
		})
		assert.Equal(w, 4*5, w.Total()-before, level)
	}
}

func (conformance) OnlyTheSameNameConflicts(w *world.World) {
	w.NeedsDistinctNames()
	long := func(n int, last string) string { return strings.Repeat("a", n-1) + last }
	for _, pair := range [][2]string{
		{"invoice:1", "invoice:2"}, {"invoice:1", "Invoice:1"}, {"a", "a "}, {"é", "e\u0301"},
		{`it's "x"; --`, `it's "y"; --`}, {"@Resource=?", "@p1 ? $1"}, {"🔒", "🔑"}, {"a|b~!", "a~!b|"}, {"a|", "a~!"},
		{long(64, "x"), long(64, "y")}, {long(65, "x"), long(65, "y")}, {long(255, "x"), long(255, "y")},
		{long(256, "x"), long(256, "y")}, {long(255, "a"), long(256, "a")}, {long(4096, "x"), long(4096, "y")},
	} {
		require.NoError(w, applock.WithAppLock(w.DB, pair[0], func(*gorm.DB) error {
			assert.True(w, w.Busy(pair[0]), "%.70q", pair[0])
			assert.False(w, w.Busy(pair[1]), "%.70q", pair[1])
			return nil
		}))
	}
}

func (conformance) HeldAnswersByName(w *world.World) {
	for _, name := range []string{"invoice:1", `'"@?|~ 🔒`, strings.Repeat("x", 300)} {
		require.NoError(w, applock.WithAppLock(w.DB, name, func(tx *gorm.DB) error {
			assert.Equal(w, applock.Exclusive, w.Held(tx, name))
			assert.Equal(w, applock.NoLock, w.Held(tx, name+"2"))
			return nil
		}))
	}
	_, err := applock.Held(w.DB, "invoice:1")
	assert.ErrorIs(w, err, applock.ErrNoTransaction)
}

func (conformance) DatabasesDoNotConflict(w *world.World) {
	w.Hold(w.DB, "invoice:1")
	other := world.New(w.T, testdb.New(w, w.Engine))
	w.SkipOnBabelfish("keeps all T-SQL databases in one lock space")
	assert.False(w, other.Busy("invoice:1"))
}

func (conformance) PrincipalsDoNotConflict(w *world.World) {
	w.NeedsDistinctNames()
	w.SkipOnBabelfish("ignores the principal")
	w.Hold(w.DB, "invoice:1", applock.Principal("dbo"))
	assert.False(w, w.Busy("invoice:1"))
	assert.True(w, w.Busy("invoice:1", applock.Principal("dbo")))
}

func (conformance) ModeTable(w *world.World) {
	const is, s, u, ix, x = applock.IntentShared, applock.Shared, applock.Update, applock.IntentExclusive, applock.Exclusive
	compatible := map[testdb.Engine][][2]applock.Mode{
		testdb.SQLServer: {{is, is}, {is, s}, {is, u}, {is, ix}, {s, s}, {s, u}, {ix, ix}},
		testdb.Postgres:  {{is, is}, {is, s}, {s, s}},
	}[w.Engine]
	if w.Table {
		compatible = nil
	}
	for _, held := range []applock.Mode{is, s, u, ix, x} {
		release := w.Hold(w.DB, "table", held)
		for _, wanted := range []applock.Mode{is, s, u, ix, x} {
			admits := slices.Contains(compatible, [2]applock.Mode{held, wanted}) || slices.Contains(compatible, [2]applock.Mode{wanted, held})
			assert.Equal(w, !admits, w.Busy("table", wanted), "%s held, %s wanted by another pool", held, wanted)
			assert.Equal(w, admits, applock.WithAppLock(w.DB, "table", world.Nothing, wanted, world.NoWait) == nil, "%s held, %s wanted by the same pool", held, wanted)
		}
		release()
	}
}

func (conformance) TwoModesOfOneNameCombine(w *world.World) {
	for _, c := range [][3]applock.Mode{
		{applock.Shared, applock.Update, applock.Update},
		{applock.IntentShared, applock.Shared, applock.Shared},
		{applock.Shared, applock.IntentExclusive, applock.Exclusive},
	} {
		var events world.Recorder
		require.NoError(w, applock.WithAppLock(w.DB, "a", world.Nothing, c[0], applock.Also("a", c[1]), applock.Observe(&events)))
		assert.Equal(w, []applock.Claim{{Resource: "a", Mode: c[2]}}, events.Of(applock.EventResult)[0].Locks)
	}
}

func (conformance) UpgradeStaysUntilTheLastRelease(w *world.World) {
	tx := w.Begin(w.DB)
	require.NoError(w, applock.Acquire(tx, []string{"a"}, applock.Shared))
	require.NoError(w, applock.Acquire(tx, []string{"a"}, applock.Exclusive))
	if err := applock.Release(tx, "a"); w.Engine == testdb.SQLServer {
		require.NoError(w, err)
		w.SkipOnBabelfish("weakens the mode on a release")
	} else {
		require.ErrorIs(w, err, applock.ErrUnsupported)
	}
	assert.Equal(w, applock.Exclusive, w.Held(tx, "a"))
	assert.True(w, w.Busy("a", applock.Shared))
}

func (conformance) ReleaseIsCounted(w *world.World) {
	w.SkipOn("locks last to the end", testdb.SQLite, testdb.Postgres, testdb.MySQL)
	require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
		require.NoError(w, applock.Acquire(tx, []string{"a", "b"}))
		require.NoError(w, applock.Acquire(tx, []string{"b"}))
		require.NoError(w, applock.Release(tx, "b"))
		assert.True(w, w.Busy("b"))
		require.NoError(w, applock.Release(tx, "b"))
		assert.False(w, w.Busy("b"))

		require.NoError(w, applock.Release(tx, "a"))
		assert.ErrorIs(w, applock.Release(tx, "a"), applock.ErrNotHeld, "fn's own lock stays")
		assert.True(w, w.Busy("a"))
		return nil
	}))
}

func (conformance) DeadlockRollsBackAndRetryRecovers(w *world.World) {
	w.NeedsDistinctNames()
	w.CreateCounter()
	cross := func(opts ...applock.Option) (errs [2]error) {
		var holding sync.WaitGroup
		holding.Add(2)
		world.InParallel(2, func(i int) {
			meet := sync.OnceFunc(func() {
				holding.Done()
				holding.Wait()
			})
			errs[i] = applock.WithAppLock([]*gorm.DB{w.DB, w.Rival}[i], "ab"[i:i+1], func(tx *gorm.DB) error {
				meet()
				if err := applock.Acquire(tx, []string{"ba"[i : i+1]}); err != nil {
					return err
				}
				return world.Increment(tx)
			}, opts...)
		})
		return errs
	}
	errs := cross()
	assert.ErrorIs(w, errors.Join(errs[:]...), applock.ErrDeadlock)
	assert.True(w, errs[0] == nil || errs[1] == nil, "one of them wins")
	assert.Equal(w, 1, w.Total())

	var events world.Recorder
	assert.Equal(w, [2]error{}, cross(applock.Retry(20), applock.Observe(&events)))
	assert.Equal(w, 3, w.Total())
	assert.ErrorIs(w, events.Of(applock.EventRetry)[0].Err, applock.ErrDeadlock)
}

func (conformance) OppositeOrdersDoNotDeadlock(w *world.World) {
	w.CreateCounter()
	world.InParallel(4, func(worker int) {
		resources := [][]string{{"c", "b", "a", "c"}, {"a", "b", "c"}}[worker%2]
		given := slices.Clone(resources)
		for range 10 {
			assert.NoError(w, applock.WithAppLocks([]*gorm.DB{w.DB, w.Rival}[worker%2], resources, world.Increment))
		}
		assert.Equal(w, given, resources)
	})
	assert.Equal(w, 40, w.Total())
}

func (conformance) RequestIsAllOrNone(w *world.World) {
	w.NeedsQuickRefusals()
	w.NeedsDistinctNames()
	w.CreateCounter()
	w.Hold(w.Pool(), "c")
	for _, timeout := range []applock.Option{world.NoWait, applock.Timeout(world.Brief)} {
		tx := w.Begin(w.DB)
		require.NoError(w, applock.Acquire(tx, []string{"a"}))
		var refusal *applock.Error
		require.ErrorAs(w, applock.Acquire(tx, []string{"d", "c", "b", "a"}, timeout), &refusal)
		assert.ErrorIs(w, refusal, applock.ErrTimeout)
		assert.Equal(w, "c", refusal.Resource)
		assert.ErrorIs(w, applock.Acquire(tx, []string{"c"}, timeout), applock.ErrTimeout)
		assert.Equal(w, []bool{true, false}, []bool{w.Busy("a"), w.Busy("d")})
		if !w.Table || w.Engine != testdb.MySQL { // InnoDB frees no row before the transaction ends
			assert.False(w, w.Busy("b"))
		}
		require.NoError(w, world.Increment(tx), "the transaction is still usable")
		require.NoError(w, tx.Commit().Error)

		assert.ErrorIs(w, applock.WithAppLocks(w.DB, []string{"b", "c"}, w.MustNotRun, timeout), applock.ErrTimeout)
		assert.False(w, w.Busy("a") || w.Busy("b"))
	}
	assert.Equal(w, 2, w.Total())
}

func (conformance) MaxLocksCountsTheTransaction(w *world.World) {
	assert.ErrorIs(w, applock.WithAppLocks(w.DB, world.Numbered(100_000), w.MustNotRun), applock.ErrTooManyLocks)
	require.NoError(w, applock.WithAppLocks(w.DB, world.Numbered(1000), func(tx *gorm.DB) error {
		assert.True(w, w.Busy("n:0") && w.Busy("n:999"))
		assert.NoError(w, applock.Acquire(tx, []string{"n:5"}))
		assert.ErrorIs(w, applock.Acquire(tx, []string{"z"}), applock.ErrTooManyLocks)
		return nil
	}))
	assert.False(w, w.Busy("n:0") || w.Busy("n:999"))
}

func (conformance) CallersTransactionKeepsTheLockToItsEnd(w *world.World) {
	w.CreateCounter()
	for _, end := range []func(*gorm.DB) *gorm.DB{(*gorm.DB).Commit, (*gorm.DB).Rollback} {
		tx := w.Begin(w.DB)
		require.NoError(w, applock.WithAppLock(tx, "a", world.Increment))
		assert.True(w, w.Busy("a"))
		require.NoError(w, end(tx).Error)
		assert.False(w, w.Busy("a"))
		assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), applock.ErrNoTransaction)
	}
	assert.Equal(w, 1, w.Total())
}

func (conformance) CallersCancelledTransactionFreesTheLock(w *world.World) {
	ctx, cancel := context.WithCancel(w.Context())
	require.NoError(w, applock.Acquire(w.DB.WithContext(ctx).Begin(), []string{"a"}))
	assert.True(w, w.Busy("a"))
	cancel()
	w.AwaitFree("a")
}

func (conformance) NestedCallRollsBackAloneAndKeepsItsLock(w *world.World) {
	w.CreateCounter()
	require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
		require.NoError(w, world.Increment(tx))
		assert.Same(w, world.ErrBoom, applock.WithAppLock(tx, "b", func(tx *gorm.DB) error {
			require.NoError(w, world.Increment(tx))
			return world.ErrBoom
		}))
		ctx, cancel := context.WithCancel(w.Context())
		defer cancel()
		assert.ErrorIs(w, applock.WithAppLock(tx.WithContext(ctx), "c", func(tx *gorm.DB) error {
			defer cancel()
			return world.Increment(tx)
		}), context.Canceled)
		assert.True(w, w.Busy("b") && w.Busy("c"))
		return nil
	}))
	assert.Equal(w, 1, w.Total())
}

func (conformance) NameFreedBySavepointIsTakenAgain(w *world.World) {
	require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
		assert.Same(w, world.ErrBoom, tx.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			return world.ErrBoom
		}))
		require.NoError(w, applock.Acquire(tx, []string{"a"}))
		assert.True(w, w.Busy("a"))
		return nil
	}))
	assert.False(w, w.Busy("a"))
}

func (conformance) PanicAndGoexitLeaveNothing(w *world.World) {
	w.CreateCounter()
	for want, leave := range world.Exits {
		got := world.EndingOf(func() {
			_ = applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
				assert.NoError(w, world.Increment(tx))
				leave()
				return nil
			})
		})
		assert.Equal(w, want, got)
		assert.False(w, w.Busy("a"))
		assert.Zero(w, world.SQLDB(w, w.DB).Stats().InUse)
		assert.NoError(w, applock.WithAppLock(w.DB, "a", world.Nothing, world.NoWait), "the slot is free")
	}
	assert.Zero(w, w.Total())
}

func (conformance) CancellationKeepsTheLockUnderFnAndCommitsNothing(w *world.World) {
	w.CreateCounter()
	ctx, cancel := context.WithCancel(w.Context())
	defer cancel()
	err := applock.WithAppLock(w.DB.WithContext(ctx), "a", func(tx *gorm.DB) error {
		require.NoError(w, world.Increment(tx))
		cancel()
		assert.ErrorIs(w, applock.WithAppLock(w.Rival, "a", w.MustNotRun, applock.Timeout(world.Brief)), applock.ErrTimeout)
		return nil
	})
	assert.ErrorIs(w, err, applock.ErrCanceled)
	assert.ErrorIs(w, err, context.Canceled)
	assert.Zero(w, w.Total())
	assert.False(w, w.Busy("a"))
	assert.ErrorIs(w, applock.WithAppLock(w.DB.WithContext(ctx), "a", w.MustNotRun), context.Canceled)
}

func (conformance) CancelledWaiterLeavesTheServer(w *world.World) {
	w.SkipOnBabelfish("does not interrupt a wait")
	release := w.Hold(w.Rival, "a")
	ctx, cancel := context.WithCancel(w.Context())
	defer cancel()
	waiter := world.Start(func() error {
		return applock.WithAppLock(w.DB.WithContext(ctx), "a", w.MustNotRun, applock.Timeout(applock.Forever))
	})
	w.AwaitWaiters(w.DB, "a", 1)
	if w.Engine != testdb.SQLite {
		w.AwaitServerWaiters(1)
	}
	cancel()
	err := <-waiter
	assert.ErrorIs(w, err, applock.ErrCanceled)
	assert.ErrorIs(w, err, context.Canceled)
	if w.Engine != testdb.SQLite {
		w.AwaitServerWaiters(0)
	}
	release()
	assert.False(w, w.Busy("a"))
}

func (conformance) DeadlineEndsTheWait(w *world.World) {
	w.Hold(w.Rival, "a")
	ctx, cancel := context.WithTimeout(w.Context(), 4*world.Brief)
	defer cancel()
	err := applock.WithAppLock(w.DB.WithContext(ctx), "a", w.MustNotRun, applock.Retry(3))
	assert.ErrorIs(w, err, applock.ErrCanceled)
	assert.ErrorIs(w, err, context.DeadlineExceeded)
	assert.NotErrorIs(w, err, applock.ErrTimeout)
}

func (conformance) RetryOutlastsAHolder(w *world.World) {
	release := w.Hold(w.Rival, "a")
	var events world.Recorder
	assert.ErrorIs(w, applock.WithAppLock(w.DB, "a", w.MustNotRun, world.NoWait, applock.Retry(2), applock.Observe(&events)), applock.ErrTimeout)
	assert.Len(w, events.Of(applock.EventResult), 3)

	tx := w.Begin(w.DB)
	assert.ErrorIs(w, applock.WithAppLock(tx, "a", w.MustNotRun, world.NoWait, applock.Retry(2), applock.Observe(&events)), applock.ErrTimeout)
	assert.Len(w, events.Of(applock.EventRetry), 2, "a caller's transaction is not retried")
	require.NoError(w, tx.Rollback().Error)

	done := world.Start(func() error {
		return applock.WithAppLock(w.DB, "a", world.Nothing, world.NoWait, applock.Retry(100), applock.Observe(&events))
	})
	w.Await("a retry", func() bool { return len(events.Of(applock.EventRetry)) > 2 })
	release()
	assert.NoError(w, <-done)
}

func (conformance) OrderIsReportedOrEnforced(w *world.World) {
	var events world.Recorder
	disorderly := func(want error) func(tx *gorm.DB) error {
		return func(tx *gorm.DB) error {
			assert.NoError(w, applock.Acquire(tx, []string{"b", "c"}, applock.Shared))
			assert.ErrorIs(w, applock.Acquire(tx, []string{"a"}), want, "a lower name")
			assert.ErrorIs(w, applock.Acquire(tx, []string{"c"}), want, "an upgrade")
			return nil
		}
	}
	require.NoError(w, applock.WithAppLock(w.DB, "b", disorderly(nil), applock.Observe(&events)))
	assert.Len(w, events.Of(applock.EventOrder), 2)
	require.NoError(w, applock.WithAppLock(w.DB, "b", disorderly(applock.ErrLockOrder), applock.StrictOrder()))
}

func (conformance) ObserverSeesWaitsAndHolds(w *world.World) {
	var events world.Recorder
	db := w.Pool(applock.Observe(&events))
	require.NoError(w, applock.WithAppLock(db, "a", world.Nothing))
	for _, resources := range [][]string{{"a"}, {"A", "a"}} {
		release := w.Hold(w.Rival, "a")
		waiter := world.Start(func() error { return applock.WithAppLocks(db, resources, world.Nothing) })
		w.AwaitWaiters(db, "a", 1)
		if w.Engine != testdb.SQLite {
			w.AwaitServerWaiters(1)
		}
		release()
		require.NoError(w, <-waiter)
	}
	require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return applock.Acquire(tx, []string{"a"}) }))

	results := events.Of(applock.EventResult)
	require.Len(w, results, 4)
	assert.Len(w, events.Of(applock.EventWait), 4)
	assert.Equal(w, applock.OutcomeGranted, results[0].Outcome)
	if w.Engine == testdb.Postgres || (w.Engine == testdb.SQLServer && !w.Babelfish) {
		assert.Equal(w, applock.OutcomeGrantedAfterWait, results[1].Outcome)
		assert.Equal(w, applock.OutcomeGrantedAfterWait, results[2].Outcome)
	}
	w.Await("every hold's end", func() bool { return len(events.Of(applock.EventEnd)) == 4 })
	for i, hold := range events.Of(applock.EventHold) {
		assert.Equal(w, hold.Holder, events.Of(applock.EventEnd)[i].Holder)
	}
}
