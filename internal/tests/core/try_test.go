package core_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func (conformance) TrySkipsABusyName(w *world.World) {
	w.CreateCounter()
	for _, holder := range []*gorm.DB{w.Rival, w.DB} {
		release := w.Hold(holder, "job")
		for _, opts := range [][]applock.Option{nil, {applock.Timeout(10 * world.Brief)}, {applock.Retry(1000)}} {
			ran, err := applock.Wrap(w.DB).TryWithAppLock("job", w.MustNotRun, opts...)
			assert.NoError(w, err)
			assert.False(w, ran)
		}
		require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
			ran, err := applock.TryWithAppLock(tx, "job", w.MustNotRun)
			assert.False(w, ran)
			assert.NoError(w, err)
			return tx.Exec("SELECT 1").Error
		}))
		release()
	}
	ran, err := applock.TryWithAppLock(w.DB, "job", func(tx *gorm.DB) error {
		assert.True(w, w.Busy("job"))
		return world.Increment(tx)
	})
	require.NoError(w, err)
	assert.True(w, ran)
	assert.Equal(w, 1, w.Total())
}

func (conformance) TryWaitsForItsOwnTimeout(w *world.World) {
	release := w.Hold(w.Rival, "job")
	var events world.Recorder
	done := world.Start(func() error {
		ran, err := applock.TryWithAppLock(w.DB, "job", world.Nothing, applock.Timeout(world.Patience), applock.Observe(&events))
		assert.True(w, ran)
		return err
	})
	w.AwaitWaiters(w.DB, "job", 1)
	release()
	assert.NoError(w, <-done)
}

func (conformance) TryKeepsATimeoutOfFn(w *world.World) {
	w.NeedsDistinctNames()
	w.Hold(w.Rival, "other")
	ran, err := applock.TryWithAppLock(w.DB, "job", func(tx *gorm.DB) error {
		return applock.WithAppLock(tx, "other", w.MustNotRun, world.NoWait)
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
	ran, err = applock.TryWithAppLock(w.DB, "job", func(*gorm.DB) error { return applock.ErrDeadlock }, applock.Retry(1), busyAgain)
	assert.True(w, ran)
	assert.Error(w, err)
}

// tries are the calls that report a busy name as no error.
var tries = map[string]func(db *gorm.DB, opts ...applock.Option) (bool, error){
	"TryWithAppLock": func(db *gorm.DB, opts ...applock.Option) (bool, error) {
		return applock.TryWithAppLock(db, "job", world.Nothing, opts...)
	},
	"Slots": func(db *gorm.DB, opts ...applock.Option) (bool, error) {
		return applock.TryWithAppLock(db, "job", world.Nothing, append(opts, applock.Slots(2))...)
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
	world.Each(t, func(w *world.World) {
		world.SQLDB(w, w.DB).SetMaxOpenConns(2)
		w.Begin(w.DB)
		w.Begin(w.DB)
		for name, try := range tries {
			world.InParallel(5, func(int) { // some wait in the queue, behind those that wait for the pool
				ran, err := try(w.DB, applock.Timeout(world.Brief))
				assert.False(w, ran, name)
				assert.ErrorIs(w, err, applock.ErrTimeout, name)
			})
		}
	}, world.Servers...)
}

func TestSilentServerIsNotABusyName(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("is too slow for the short timeout")
		for name, try := range tries {
			w.Sub(name, func(w *world.World) {
				w.Parallel()
				w, proxy := w.BehindProxy()
				require.NoError(w, w.DB.Exec("SELECT 1").Error)
				defer proxy.Stall()()
				ran, err := try(w.DB, applock.Timeout(world.Brief))
				assert.False(w, ran)
				assert.ErrorIs(w, err, applock.ErrTimeout)
			})
		}
	}, world.Servers...)
}

func TestUncontendedRequestIsOneRoundTrip(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Wrap = nil
		w, proxy := w.BehindProxy()
		count := func(run func() error) int64 { return world.RoundTrips(w, proxy, run) }
		plain := count(func() error { return applock.WithAppLock(w.DB, "job", world.Nothing) })
		for _, name := range []string{"TryWithAppLock", "Slots"} {
			assert.Equal(w, plain, count(func() error { _, err := tries[name](w.DB); return err }), name)
		}
		assert.Equal(w, plain, count(func() error {
			_, err := applock.WithFreeLocks(w.DB, world.Numbered(1000), 10, func(*gorm.DB, []string) error { return nil })
			return err
		}))

		for _, slots := range []int{1, 8} {
			n := 0
			assert.EqualValues(w, 1, count(func() error {
				n++
				w.LockSession(w.DB, applock.Name("session", slots, n), applock.Slots(slots))
				return nil
			}), "%d slots", slots)
		}
	}, world.Servers...)
}
