package applock_test

import (
	"context"
	"database/sql"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func (conformance) SlotsAreReachedAndNeverPassed(w *world) {
	slots := map[bool]int64{false: 3, true: 1}[w.Engine == testdb.SQLite]
	var inside, entered atomic.Int64
	full := make(chan struct{})
	work := func() error {
		assert.LessOrEqual(w, inside.Add(1), slots)
		defer inside.Add(-1)
		if entered.Add(1) == slots {
			assert.True(w, w.busy("export", applock.Slots(3)))
			close(full)
		}
		<-full
		return nil
	}
	inParallel(8, func(worker int) {
		db := []*gorm.DB{w.db, w.rival}[worker%2]
		for range 3 {
			if worker < 4 && w.Engine != testdb.SQLite {
				assert.NoError(w, applock.WithSessionLock(db, "export", func(context.Context) error { return work() }, applock.Slots(3)))
			} else {
				assert.NoError(w, applock.WithAppLock(db, "export", func(*gorm.DB) error { return work() }, applock.Slots(3)))
			}
		}
	})
}

func (conformance) WaiterGetsWhicheverSlotFrees(w *world) {
	w.needsDistinctNames()
	names := []string{"export", "export:%slot2", "export:%slot3"}
	for _, holder := range []*gorm.DB{w.db, w.rival} {
		for freed := range names {
			var releases []func()
			for _, name := range names {
				releases = append(releases, w.hold(holder, name))
			}
			done := start(func() error {
				return applock.WithAppLock(w.db, "export", func(tx *gorm.DB) error {
					assert.Equal(w, applock.Exclusive, w.held(tx, names[freed]))
					return nil
				}, applock.Slots(3))
			})
			w.awaitWaiters(w.db, "export", 1)
			releases[freed]()
			assert.NoError(w, <-done)
			for _, release := range releases {
				release()
			}
		}
	}
}

func (conformance) LargestNumberOfSlotsIsTheLimit(w *world) {
	w.needsDistinctNames()
	name := strings.Repeat("x", 4096) // the longest, so that every slot's name is longer
	w.hold(w.db, name, applock.Slots(2))
	w.hold(w.db, name, applock.Slots(2))
	assert.True(w, w.busy(name))
	assert.True(w, w.busy(name, applock.Slots(2)))
	h := w.lockSession(w.db, name, applock.Slots(3))
	assert.True(w, w.busy(name, applock.Slots(3)))
	assert.NoError(w, w.db.WithContext(h.Context()).Transaction(func(tx *gorm.DB) error { return applock.Fence(tx) }))

	err := applock.WithAppLock(w.rival, name, w.mustNotRun, applock.Slots(3), applock.Timeout(10*brief))
	var refusal *applock.Error
	require.ErrorAs(w, err, &refusal)
	assert.ErrorIs(w, err, applock.ErrTimeout)
	assert.Equal(w, name, refusal.Resource)
}

func (conformance) TransactionKeepsItsOneSlot(w *world) {
	w.needsDistinctNames()
	two := applock.Slots(2)
	releaseFirst, releaseSecond := w.hold(w.rival, "export", two), w.hold(w.rival, "export", two)
	require.NoError(w, w.db.Transaction(func(tx *gorm.DB) error {
		assert.ErrorIs(w, applock.Acquire(tx, []string{"export"}, two, applock.Timeout(brief)), applock.ErrTimeout)
		done := start(func() error { return applock.Acquire(tx, []string{"export"}, two) })
		w.awaitWaiters(w.db, "export", 1)
		releaseSecond()
		require.NoError(w, <-done)
		releaseFirst()

		assert.NoError(w, applock.WithAppLock(tx, "export", nothing, two, applock.StrictOrder()))
		assert.NoError(w, tx.Scopes(applock.Lock("export", two)).Exec("SELECT 1").Error)
		assert.False(w, w.busy("export"))
		mode, err := applock.Held(tx, "export", two)
		assert.Equal(w, applock.Exclusive, mode)
		return err
	}))
	assert.False(w, w.busy("export:%slot2"))
}

func (conformance) SlotHolderReadsWhatTheLastCommitted(w *world) {
	w.needsDistinctNames()
	w.skipOnBabelfish("has PostgreSQL's snapshots")
	w.createCounter()
	w.hold(w.rival, "counter") // which leaves one slot
	for _, level := range []sql.IsolationLevel{sql.LevelDefault, sql.LevelRepeatableRead, sql.LevelSerializable} {
		before := w.total()
		var claimed atomic.Int64
		inParallel(4, func(worker int) {
			db := []*gorm.DB{w.db, w.rival}[worker%2]
			for range 10 {
				assert.NoError(w, applock.WithAppLock(db, "counter", increment, applock.Slots(2), applock.Isolation(level)))
				ran, err := applock.WithFreeLocks(db, []string{"counter", "counter:%slot2"}, 2,
					func(tx *gorm.DB, _ []string) error { return increment(tx) }, applock.Isolation(level))
				if assert.NoError(w, err) && ran {
					claimed.Add(1)
				}
			}
		})
		assert.EqualValues(w, 40+claimed.Load(), w.total()-before, level)
	}
}

func TestSnapshotOfAFreeLockComesAfterItsGrantOnPostgres(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		// The commit comes between the start of the lock statement and its try of the last candidate.
		require.NoError(w, w.rival.Exec(`CREATE SCHEMA slow; CREATE FUNCTION slow.pg_try_advisory_xact_lock(key bigint) RETURNS boolean
			LANGUAGE sql AS 'SELECT pg_catalog.pg_advisory_xact_lock(key) IS NOT NULL'`).Error)
		w.DSN += "&search_path=slow,public,pg_catalog"
		db := w.pool()
		var done <-chan error
		require.NoError(w, applock.WithAppLock(w.rival, "counter", func(tx *gorm.DB) error {
			done = start(func() error { return applock.WithAppLock(db, "counter", increment, applock.Slots(2), repeatableRead) })
			w.awaitServerWaiters(1)
			return increment(tx)
		}))
		require.NoError(w, <-done)
		assert.Equal(w, 2, w.total())

		tx := w.begin(w.db, &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
		assert.ErrorIs(w, applock.Acquire(tx, []string{"counter"}, applock.Slots(2)), applock.ErrStaleSnapshot)
		assert.False(w, w.busy("counter"))
		assert.NoError(w, applock.Acquire(tx, []string{"counter"}, applock.Slots(2), applock.AllowStaleSnapshot()))
	}, testdb.Postgres)
}

func TestWaitersForASlotLeaveThePoolFree(t *testing.T) {
	each(t, func(w *world) {
		sqlDB(w, w.db).SetMaxOpenConns(2)
		two := applock.Slots(2)
		releases := []func(){w.hold(w.rival, "export", two), w.hold(w.rival, "export", two)}
		var all sync.WaitGroup
		for range 20 {
			all.Go(func() { assert.NoError(w, applock.WithAppLock(w.db, "export", nothing, two)) })
		}
		w.awaitWaiters(w.db, "export", 20)
		assert.NoError(w, applock.WithAppLock(w.db, "other", nothing))
		for _, release := range releases {
			release()
		}
		all.Wait()
	}, servers...)
}

func TestSlotsOfTheContextAreNoDeadlockUntilAllAre(t *testing.T) {
	each(t, func(w *world) {
		two := applock.Slots(2)
		first := w.lockSession(w.db, "export", two)
		second := w.lockSession(w.db.WithContext(first.Context()), "export", two)
		assert.ErrorIs(w, applock.WithAppLock(w.db.WithContext(second.Context()), "export", w.mustNotRun, two), applock.ErrDeadlock)
	}, servers...)
}

func TestBadCoordinationCallsSendNothing(t *testing.T) {
	w, peer := scripted(t, nil)
	two, free := applock.Slots(2), func(*gorm.DB, []string) error { return errBoom }
	second := func(_ bool, err error) error { return err }
	for name, err := range map[string]error{
		"no slots":         applock.WithAppLock(w.db, "a", w.mustNotRun, applock.Slots(0)),
		"two names":        applock.WithAppLocks(w.db, []string{"a", "b"}, w.mustNotRun, two),
		"Also":             applock.WithAppLock(w.db, "a", w.mustNotRun, two, applock.Also("b", applock.Exclusive)),
		"shared slots":     applock.WithAppLock(w.db, "a", w.mustNotRun, two, applock.Shared),
		"two scopes":       w.db.Scopes(applock.Lock("a", two), applock.Lock("b")).Exec("SELECT 1").Error,
		"slots of a model": applock.WithRecordLock(w.db, invoiceNo(1), w.mustNotRun, two),
		"slots by default": w.Open(w).Use(applock.New(two)),
		"try without fn":   second(applock.TryWithAppLock(w.db, "a", nil)),
		"no limit":         second(applock.WithFreeLocks(w.db, []string{"a"}, 0, free)),
		"free without fn":  second(applock.WithFreeLocks(w.db, []string{"a"}, 1, nil)),
		"free slots":       second(applock.WithFreeLocks(w.db, []string{"a"}, 1, free, two)),
		"empty candidate":  second(applock.WithFreeLocks(w.db, []string{"a", ""}, 1, free)),
		"lead without fn":  applock.Lead(w.db, "a", nil),
		"shared leader":    applock.Lead(w.db, "a", idle, applock.Shared),
	} {
		assert.ErrorIs(t, err, applock.ErrInvalid, name)
	}
	assert.ErrorIs(t, applock.WithAppLock(w.db, "a", w.mustNotRun, applock.Slots(1001)), applock.ErrTooManyLocks)
	assert.ErrorIs(t, second(applock.WithFreeLocks(w.db, numbered(1001), 1, free)), applock.ErrTooManyLocks)
	assert.ErrorIs(t, applock.Fence(w.db), applock.ErrNoTransaction)
	assert.ErrorIs(t, (*applock.Handle)(nil).Release(), applock.ErrNotHeld)
	assert.Empty(t, kinds(peer))
}
