package core_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestBusyNameTiesUpAtMostTwoConnections(t *testing.T) {
	world.Each(t, func(w *world.World) {
		const waiters = 24
		w.CreateCounter()
		pool := world.SQLDB(w, w.DB)
		for name, wait := range map[string]func(worker int) error{
			"exclusive":  func(int) error { return applock.WithAppLock(w.DB, "hot", world.Nothing) },
			"shared":     func(int) error { return applock.WithAppLock(w.DB, "hot", world.Nothing, applock.Shared) },
			"every mode": func(worker int) error { return applock.WithAppLock(w.DB, "hot", world.Nothing, applock.Mode(worker%5)) },
			"with other names": func(worker int) error {
				return applock.WithAppLock(w.DB, "hot", world.Nothing, applock.Shared, applock.Also(applock.Name("own", worker), applock.Exclusive))
			},
			"scope": func(int) error {
				return w.DB.Scopes(applock.Lock("hot")).Model(&world.Counter{ID: 1}).Update("total", 1).Error
			},
		} {
			pool.SetMaxOpenConns(3)
			release := w.Hold(w.Rival, "hot")
			var all sync.WaitGroup
			for worker := range waiters {
				all.Go(func() { assert.NoError(w, wait(worker), name) })
			}
			w.AwaitWaiters(w.DB, "hot", waiters)
			assert.NoError(w, applock.WithAppLock(w.DB, "cold", world.Nothing), name)
			assert.LessOrEqual(w, w.Waiters(w), 2, name)
			release()
			all.Wait()
		}
	}, world.Servers...)
}

func TestQueueIsFirstComeFirstServed(t *testing.T) {
	world.Each(t, func(w *world.World) {
		release := w.Hold(w.Rival, "a")
		served := make(chan int, 8)
		var all sync.WaitGroup
		for i := range cap(served) {
			all.Go(func() {
				assert.NoError(w, applock.WithAppLock(w.DB, "a", func(*gorm.DB) error {
					served <- i
					return nil
				}))
			})
			w.AwaitWaiters(w.DB, "a", i+1)
		}
		release()
		all.Wait()
		for i := range cap(served) {
			assert.Equal(w, i, <-served)
		}
	})
}

func TestSharedHoldersRunTogetherWithoutLimit(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.NeedsSharedModes()
		var inside sync.WaitGroup
		inside.Add(12)
		world.InParallel(12, func(int) {
			assert.NoError(w, applock.WithAppLock(w.DB, "a", func(*gorm.DB) error {
				inside.Done()
				inside.Wait()
				return nil
			}, applock.Shared))
		})
	})
}

func TestSharersHeldUpByOtherNamesBlockNobody(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.NeedsSharedModes()
		edit := func(invoice string) error {
			return applock.WithAppLock(w.DB, invoice, world.Nothing, applock.Also("tenant:7", applock.Shared))
		}
		var waiters []<-chan error
		var releases []func()
		for _, invoice := range []string{"invoice:1", "invoice:2", "tenant:7:invoice:3"} {
			releases = append(releases, w.Hold(w.Rival, invoice))
			waiters = append(waiters, world.Start(func() error { return edit(invoice) }))
			w.AwaitServerWaiters(len(waiters))
		}
		assert.NoError(w, edit("invoice:9"))

		// Nor once the shared name has been busy.
		releases[2]()
		require.NoError(w, <-waiters[2])
		closeMonth := w.Hold(w.Rival, "tenant:7")
		late := world.Start(func() error { return edit("invoice:9") })
		w.AwaitServerWaiters(3)
		closeMonth()
		assert.NoError(w, <-late)

		releases[0]()
		releases[1]()
		assert.NoError(w, errors.Join(<-waiters[0], <-waiters[1]))
	})
}

// Both callers that may wait for "a" at the server hold it already, and wait for other names.
func TestNameThatComesFreeUnnoticedIsGranted(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("does not interrupt a wait")
		w.NeedsSharedModes()
		var all sync.WaitGroup
		var releases []func()
		for i, name := range []string{"b", "c"} {
			releases = append(releases, w.Hold(w.Rival, name))
			all.Go(func() {
				assert.NoError(w, applock.WithAppLock(w.DB, name, world.Nothing, applock.Also("a", applock.Shared)))
			})
			w.AwaitServerWaiters(i + 1)
		}
		ctx, giveUp := context.WithCancel(w.Context())
		defer giveUp()
		exclusive := world.Start(func() error { return applock.WithAppLock(w.Rival.WithContext(ctx), "a", w.MustNotRun) })
		w.AwaitServerWaiters(3)
		late := world.Start(func() error { return applock.WithAppLock(w.DB, "a", world.Nothing, applock.Shared) })
		w.Await("the refused probe", func() bool {
			return slices.ContainsFunc(world.LocalInfo(w.DB, "a"), func(i applock.LockInfo) bool { return i.Owner == "" })
		})
		giveUp()
		assert.ErrorIs(w, <-exclusive, applock.ErrCanceled)
		assert.NoError(w, <-late)
		for _, release := range releases {
			release()
		}
		all.Wait()
	})
}

func TestCallersHeldUpByOneNameDoNotBlockAnother(t *testing.T) {
	world.Each(t, func(w *world.World) {
		const waiters = 6
		// Each runs fn while it holds "a".
		holders := map[string]func(fn func() error) error{
			"same pool": func(fn func() error) error {
				return applock.WithAppLock(w.DB, "a", func(*gorm.DB) error { return fn() })
			},
			"other pool": func(fn func() error) error {
				return applock.WithAppLock(w.Rival, "a", func(*gorm.DB) error { return fn() })
			},
			"session": func(fn func() error) error {
				return applock.WithSessionLock(w.DB, "a", func(context.Context) error { return fn() })
			},
		}
		for holder, holdA := range holders {
			for _, mode := range []applock.Mode{applock.Exclusive, applock.Shared} {
				w.Sub(holder+"/"+mode.String(), func(w *world.World) {
					var all sync.WaitGroup
					defer all.Wait()
					assert.NoError(w, holdA(func() error {
						for range waiters {
							all.Go(func() {
								assert.NoError(w, applock.WithAppLock(w.DB, "a", world.Nothing, mode, applock.Also("b", applock.Exclusive)))
							})
						}
						w.Await("waiters", func() bool {
							forA := slices.DeleteFunc(world.LocalInfo(w.DB, "a"), func(i applock.LockInfo) bool { return i.Granted })
							queuedForB := slices.DeleteFunc(world.LocalInfo(w.DB, "b"), func(i applock.LockInfo) bool { return i.Owner != "" })
							return len(forA)+len(queuedForB) == waiters
						})
						return errors.Join(
							applock.WithAppLock(w.DB, "b", world.Nothing, applock.Timeout(world.Patience/4)),
							applock.WithAppLock(w.DB, "b", world.Nothing, world.NoWait),
							applock.WithAppLocks(w.DB, []string{"a:free", "b", "c"}, world.Nothing, applock.Timeout(world.Patience/4)),
						)
					}))
				})
			}
		}
	}, world.Servers...)
}

func TestSharedCallerPassesExclusiveOnesHeldUpByOtherNames(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.NeedsSharedModes()
		releases := []func(){w.Hold(w.DB, "z", applock.Shared)}
		var all sync.WaitGroup
		for _, name := range world.Numbered(4) {
			releases = append(releases, w.Hold(w.Rival, name))
			all.Go(func() { assert.NoError(w, applock.WithAppLocks(w.DB, []string{name, "z"}, world.Nothing)) })
		}
		w.AwaitWaiters(w.DB, "z", 4)
		assert.NoError(w, applock.WithAppLock(w.DB, "z", world.Nothing, applock.Shared, applock.Timeout(world.Patience/4)))
		for _, release := range releases {
			release()
		}
		all.Wait()
	})
}

func TestErrorNamesTheStage(t *testing.T) {
	world.Each(t, func(w *world.World) {
		stage := func(name string) applock.Stage {
			var refusal *applock.Error
			require.ErrorAs(w, applock.WithAppLock(w.DB, name, w.MustNotRun, applock.Timeout(world.Brief)), &refusal)
			assert.ErrorIs(w, refusal, applock.ErrTimeout)
			assert.Equal(w, name, refusal.Resource)
			return refusal.Stage
		}
		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		release := w.Hold(w.Rival, "a")
		waiter := world.Start(func() error { return applock.WithAppLock(w.DB, "a", world.Nothing) })
		w.AwaitServerWaiters(1)
		assert.Equal(w, applock.StageQueue, stage("a"))
		assert.Equal(w, applock.StagePool, stage("b"))
		release()
		assert.NoError(w, <-waiter)
	}, world.Servers...)
}

func TestRequestInATransactionSkipsTheQueue(t *testing.T) {
	world.Each(t, func(w *world.World) {
		var waiter <-chan error
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
			waiter = world.Start(func() error { return applock.WithAppLocks(w.DB, []string{"a", "b"}, world.Nothing) })
			w.AwaitWaiters(w.DB, "a", 1)
			return applock.Acquire(tx, []string{"b"})
		}))
		assert.NoError(w, <-waiter)
	})
}
