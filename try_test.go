package applock_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func (conformance) TrySkipsABusyName(w *world) {
	w.createCounter()
	for _, holder := range []*gorm.DB{w.rival, w.db} {
		release := w.hold(holder, "job")
		for _, opts := range [][]applock.Option{nil, {applock.Timeout(10 * brief)}, {applock.Retry(1000)}} {
			ran, err := applock.Wrap(w.db).TryWithAppLock("job", w.mustNotRun, opts...)
			assert.NoError(w, err)
			assert.False(w, ran)
		}
		require.NoError(w, w.db.Transaction(func(tx *gorm.DB) error {
			ran, err := applock.TryWithAppLock(tx, "job", w.mustNotRun)
			assert.False(w, ran)
			assert.NoError(w, err)
			return tx.Exec("SELECT 1").Error
		}))
		release()
	}
	ran, err := applock.TryWithAppLock(w.db, "job", func(tx *gorm.DB) error {
		assert.True(w, w.busy("job"))
		return increment(tx)
	})
	require.NoError(w, err)
	assert.True(w, ran)
	assert.Equal(w, 1, w.total())
}

func (conformance) TryWaitsForItsOwnTimeout(w *world) {
	release := w.hold(w.rival, "job")
	var events recorder
	done := start(func() error {
		ran, err := applock.TryWithAppLock(w.db, "job", nothing, applock.Timeout(patience), applock.Observe(&events))
		assert.True(w, ran)
		return err
	})
	w.awaitWaiters(w.db, "job", 1)
	release()
	assert.NoError(w, <-done)
}

func (conformance) TryKeepsATimeoutOfFn(w *world) {
	w.needsDistinctNames()
	w.hold(w.rival, "other")
	ran, err := applock.TryWithAppLock(w.db, "job", func(tx *gorm.DB) error {
		return applock.WithAppLock(tx, "other", w.mustNotRun, noWait)
	})
	assert.True(w, ran)
	assert.ErrorIs(w, err, applock.ErrTimeout)

	// The second try finds the name busy, after fn has failed in the first.
	tries := 0
	busyAgain := applock.Intercept(func(context.Context, []applock.Claim) error {
		if tries++; tries > 1 {
			return applock.ErrTimeout
		}
		return nil
	})
	ran, err = applock.TryWithAppLock(w.db, "job", func(*gorm.DB) error { return applock.ErrDeadlock }, applock.Retry(1), busyAgain)
	assert.True(w, ran)
	assert.Error(w, err)
}

// tries are the calls that report a busy name as no error.
var tries = map[string]func(db *gorm.DB, opts ...applock.Option) (bool, error){
	"TryWithAppLock": func(db *gorm.DB, opts ...applock.Option) (bool, error) {
		return applock.TryWithAppLock(db, "job", nothing, opts...)
	},
	"Slots": func(db *gorm.DB, opts ...applock.Option) (bool, error) {
		return applock.TryWithAppLock(db, "job", nothing, append(opts, applock.Slots(2))...)
	},
	"WithFreeLocks": func(db *gorm.DB, opts ...applock.Option) (bool, error) {
		return applock.WithFreeLocks(db, []string{"job"}, 1, func(*gorm.DB, []string) error { return nil }, opts...)
	},
	"TryLockSession": func(db *gorm.DB, opts ...applock.Option) (bool, error) {
		h, ok, err := applock.TryLockSession(db, "job", opts...)
		if ok {
			err = h.Release()
		}
		return ok, err
	},
}

func TestFullPoolIsNotABusyName(t *testing.T) {
	each(t, func(w *world) {
		sqlDB(w, w.db).SetMaxOpenConns(2)
		w.begin(w.db)
		w.begin(w.db)
		for name, try := range tries {
			inParallel(5, func(int) { // some wait in the queue, behind those that wait for the pool
				ran, err := try(w.db, applock.Timeout(brief))
				assert.False(w, ran, name)
				assert.ErrorIs(w, err, applock.ErrTimeout, name)
			})
		}
	}, servers...)
}

func TestSilentServerIsNotABusyName(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("is too slow for the short timeout")
		for name, try := range tries {
			w.sub(name, func(w *world) {
				w.Parallel()
				w, proxy := w.proxied()
				require.NoError(w, w.db.Exec("SELECT 1").Error)
				defer proxy.Stall()()
				ran, err := try(w.db, applock.Timeout(brief))
				assert.False(w, ran)
				assert.ErrorIs(w, err, applock.ErrTimeout)
			})
		}
	}, servers...)
}

func TestUncontendedRequestIsOneRoundTrip(t *testing.T) {
	each(t, func(w *world) {
		w.Wrap = nil
		w, proxy := w.proxied()
		count := func(run func() error) int64 { return roundTrips(w, proxy, run) }
		plain := count(func() error { return applock.WithAppLock(w.db, "job", nothing) })
		for _, name := range []string{"TryWithAppLock", "Slots"} {
			assert.Equal(w, plain, count(func() error { _, err := tries[name](w.db); return err }), name)
		}
		assert.Equal(w, plain, count(func() error {
			_, err := applock.WithFreeLocks(w.db, numbered(1000), 10, func(*gorm.DB, []string) error { return nil })
			return err
		}))

		for _, slots := range []int{1, 8} {
			n := 0
			assert.EqualValues(w, 1, count(func() error {
				n++
				w.lockSession(w.db, applock.Name("session", slots, n), applock.Slots(slots))
				return nil
			}), "%d slots", slots)
		}
	}, servers...)
}
