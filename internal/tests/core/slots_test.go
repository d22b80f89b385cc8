package core_test

import (
	"context"
	"database/sql"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/queue"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func (conformance) SlotsAreReachedAndNeverPassed(w *world.World) {
	slots := map[bool]int64{false: 3, true: 1}[w.Engine == testdb.SQLite]
	var inside, entered atomic.Int64
	full := make(chan struct{})
	work := func() error {
		assert.LessOrEqual(w, inside.Add(1), slots)
		defer inside.Add(-1)
		if entered.Add(1) == slots {
			assert.True(w, w.Busy("export", applock.Slots(3)))
			close(full)
		}
		<-full
		return nil
	}
	world.InParallel(8, func(worker int) {
		db := []*gorm.DB{w.DB, w.Rival}[worker%2]
		for range 3 {
			if worker < 4 && w.Engine != testdb.SQLite {
				assert.NoError(w, applock.WithSessionLock(db, "export", func(context.Context) error { return work() }, applock.Slots(3)))
			} else {
				assert.NoError(w, applock.WithAppLock(db, "export", func(*gorm.DB) error { return work() }, applock.Slots(3)))
			}
		}
	})
}

func (conformance) WaiterGetsWhicheverSlotFrees(w *world.World) {
	w.NeedsDistinctNames()
	names := []string{"export", "export:%slot2", "export:%slot3"}
	for _, holder := range []*gorm.DB{w.DB, w.Rival} {
		for freed := range names {
			var releases []func()
			for _, name := range names {
				releases = append(releases, w.Hold(holder, name))
			}
			done := world.Start(func() error {
				return applock.WithAppLock(w.DB, "export", func(tx *gorm.DB) error {
					assert.Equal(w, applock.Exclusive, w.Held(tx, names[freed]))
					return nil
				}, applock.Slots(3))
			})
			w.AwaitWaiters(w.DB, "export", 1)
			releases[freed]()
			assert.NoError(w, <-done)
			for _, release := range releases {
				release()
			}
		}
	}
}

// Load can only lengthen the times, so it cannot fail this.
func (conformance) SlotRestsAfterLongUse(w *world.World) {
	w.NeedsDistinctNames()
	two := applock.Slots(2)
	kinds := []func(name string, work func()) error{
		func(name string, work func()) error {
			return applock.WithAppLock(w.DB, name, func(*gorm.DB) error { work(); return nil }, two)
		},
		func(name string, work func()) error {
			return applock.WithSessionLock(w.DB, name, func(context.Context) error { work(); return nil }, two)
		},
	}
	names := world.Numbered(len(kinds))
	for _, name := range names {
		w.Hold(w.Rival, name) // which leaves one slot
	}
	world.InParallel(len(kinds), func(i int) {
		var freed time.Time
		assert.NoError(w, kinds[i](names[i], func() { time.Sleep(queue.MaxSlotUse); freed = time.Now() }))
		assert.NoError(w, kinds[i](names[i], func() { assert.GreaterOrEqual(w, time.Since(freed), queue.SlotRest) }))
	})
}

func (conformance) LargestNumberOfSlotsIsTheLimit(w *world.World) {
	w.NeedsDistinctNames()
	name := strings.Repeat("x", 4096) // the longest, so that every slot's name is longer
	w.Hold(w.DB, name, applock.Slots(2))
	w.Hold(w.DB, name, applock.Slots(2))
	assert.True(w, w.Busy(name))
	assert.True(w, w.Busy(name, applock.Slots(2)))
	h := w.LockSession(w.DB, name, applock.Slots(3))
	assert.True(w, w.Busy(name, applock.Slots(3)))
	assert.NoError(w, w.DB.WithContext(h.Context()).Transaction(func(tx *gorm.DB) error { return applock.Fence(tx) }))

	err := applock.WithAppLock(w.Rival, name, w.MustNotRun, applock.Slots(3), applock.Timeout(10*world.Brief))
	var refusal *applock.Error
	require.ErrorAs(w, err, &refusal)
	assert.ErrorIs(w, err, applock.ErrTimeout)
	assert.Equal(w, name, refusal.Resource)
}

func (conformance) TransactionKeepsItsOneSlot(w *world.World) {
	w.NeedsQuickRefusals()
	w.NeedsDistinctNames()
	two := applock.Slots(2)
	releaseFirst, releaseSecond := w.Hold(w.Rival, "export", two), w.Hold(w.Rival, "export", two)
	require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
		assert.ErrorIs(w, applock.Acquire(tx, []string{"export"}, two, applock.Timeout(world.Brief)), applock.ErrTimeout)
		done := world.Start(func() error { return applock.Acquire(tx, []string{"export"}, two) })
		w.AwaitWaiters(w.DB, "export", 1)
		releaseSecond()
		require.NoError(w, <-done)
		releaseFirst()

		assert.NoError(w, applock.WithAppLock(tx, "export", world.Nothing, two, applock.StrictOrder()))
		assert.NoError(w, tx.Scopes(applock.Lock("export", two)).Exec("SELECT 1").Error)
		assert.False(w, w.Busy("export"))
		mode, err := applock.Held(tx, "export", two)
		assert.Equal(w, applock.Exclusive, mode)
		return err
	}))
	assert.False(w, w.Busy("export:%slot2"))
}

func (conformance) SlotHolderReadsWhatTheLastCommitted(w *world.World) {
	w.NeedsDistinctNames()
	w.SkipOnBabelfish("has PostgreSQL's snapshots")
	w.CreateCounter()
	w.Hold(w.Rival, "counter") // which leaves one slot
	for _, level := range []sql.IsolationLevel{sql.LevelDefault, sql.LevelRepeatableRead, sql.LevelSerializable} {
		before := w.Total()
		var claimed atomic.Int64
		world.InParallel(4, func(worker int) {
			db := []*gorm.DB{w.DB, w.Rival}[worker%2]
			for range 10 {
				assert.NoError(w, applock.WithAppLock(db, "counter", world.Increment, applock.Slots(2), applock.Isolation(level)))
				ran, err := applock.WithFreeLocks(db, []string{"counter", "counter:%slot2"}, 2,
					func(tx *gorm.DB, _ []string) error { return world.Increment(tx) }, applock.Isolation(level))
				if assert.NoError(w, err) && ran {
					claimed.Add(1)
				}
			}
		})
		assert.EqualValues(w, 40+claimed.Load(), w.Total()-before, level)
	}
}

func TestSnapshotOfAFreeLockComesAfterItsGrantOnPostgres(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipWithTable("calls no advisory function")
		w.CreateCounter()
		// The commit comes between the start of the lock statement and its try of the last candidate.
		require.NoError(w, w.Rival.Exec(`CREATE SCHEMA slow; CREATE FUNCTION slow.pg_try_advisory_xact_lock(key bigint) RETURNS boolean
			LANGUAGE sql AS 'SELECT pg_catalog.pg_advisory_xact_lock(key) IS NOT NULL'`).Error)
		w.DSN += "&search_path=slow,public,pg_catalog"
		db := w.Pool()
		var done <-chan error
		require.NoError(w, applock.WithAppLock(w.Rival, "counter", func(tx *gorm.DB) error {
			done = world.Start(func() error {
				return applock.WithAppLock(db, "counter", world.Increment, applock.Slots(2), world.RepeatableRead)
			})
			w.AwaitServerWaiters(1)
			return world.Increment(tx)
		}))
		require.NoError(w, <-done)
		assert.Equal(w, 2, w.Total())

		tx := w.Begin(w.DB, &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
		assert.ErrorIs(w, applock.Acquire(tx, []string{"counter"}, applock.Slots(2)), applock.ErrStaleSnapshot)
		assert.False(w, w.Busy("counter"))
		assert.NoError(w, applock.Acquire(tx, []string{"counter"}, applock.Slots(2), applock.AllowStaleSnapshot()))
	}, testdb.Postgres)
}

func TestWaitersForASlotLeaveThePoolFree(t *testing.T) {
	world.Each(t, func(w *world.World) {
		world.SQLDB(w, w.DB).SetMaxOpenConns(2)
		two := applock.Slots(2)
		releases := []func(){w.Hold(w.Rival, "export", two), w.Hold(w.Rival, "export", two)}
		var all sync.WaitGroup
		for range 20 {
			all.Go(func() { assert.NoError(w, applock.WithAppLock(w.DB, "export", world.Nothing, two)) })
		}
		w.AwaitWaiters(w.DB, "export", 20)
		assert.NoError(w, applock.WithAppLock(w.DB, "other", world.Nothing))
		for _, release := range releases {
			release()
		}
		all.Wait()
	}, world.Servers...)
}

func TestSlotsOfTheContextAreNoDeadlockUntilAllAre(t *testing.T) {
	world.Each(t, func(w *world.World) {
		two := applock.Slots(2)
		first := w.LockSession(w.DB, "export", two)
		second := w.LockSession(w.DB.WithContext(first.Context()), "export", two)
		assert.ErrorIs(w, applock.WithAppLock(w.DB.WithContext(second.Context()), "export", w.MustNotRun, two), applock.ErrDeadlock)
	}, world.Servers...)
}

func TestBadCoordinationCallsSendNothing(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	two, free := applock.Slots(2), func(*gorm.DB, []string) error { return world.ErrBoom }
	second := func(_ bool, err error) error { return err }
	for name, err := range map[string]error{
		"no slots":         applock.WithAppLock(w.DB, "a", w.MustNotRun, applock.Slots(0)),
		"two names":        applock.WithAppLocks(w.DB, []string{"a", "b"}, w.MustNotRun, two),
		"Also":             applock.WithAppLock(w.DB, "a", w.MustNotRun, two, applock.Also("b", applock.Exclusive)),
		"shared slots":     applock.WithAppLock(w.DB, "a", w.MustNotRun, two, applock.Shared),
		"two scopes":       w.DB.Scopes(applock.Lock("a", two), applock.Lock("b")).Exec("SELECT 1").Error,
		"slots of a model": applock.WithRecordLock(w.DB, world.InvoiceNo(1), w.MustNotRun, two),
		"slots by default": w.Open(w).Use(applock.New(two)),
		"try without fn":   second(applock.TryWithAppLock(w.DB, "a", nil)),
		"no limit":         second(applock.WithFreeLocks(w.DB, []string{"a"}, 0, free)),
		"free without fn":  second(applock.WithFreeLocks(w.DB, []string{"a"}, 1, nil)),
		"free slots":       second(applock.WithFreeLocks(w.DB, []string{"a"}, 1, free, two)),
		"empty candidate":  second(applock.WithFreeLocks(w.DB, []string{"a", ""}, 1, free)),
		"lead without fn":  applock.Lead(w.DB, "a", nil),
		"shared leader":    applock.Lead(w.DB, "a", world.Idle, applock.Shared),
	} {
		assert.ErrorIs(t, err, applock.ErrInvalid, name)
	}
	assert.ErrorIs(t, applock.WithAppLock(w.DB, "a", w.MustNotRun, applock.Slots(1001)), applock.ErrTooManyLocks)
	assert.ErrorIs(t, second(applock.WithFreeLocks(w.DB, world.Numbered(1001), 1, free)), applock.ErrTooManyLocks)
	assert.ErrorIs(t, applock.Fence(w.DB), applock.ErrNoTransaction)
	assert.ErrorIs(t, (*applock.Handle)(nil).Release(), applock.ErrNotHeld)
	assert.Empty(t, kinds(peer))
}
