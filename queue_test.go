package applock_test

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
)

func TestBusyNameTiesUpAtMostTwoConnections(t *testing.T) {
	each(t, func(w *world) {
		const waiters = 24
		w.createCounter()
		pool := sqlDB(w, w.db)
		for name, wait := range map[string]func(worker int) error{
			"exclusive":  func(int) error { return applock.WithAppLock(w.db, "hot", nothing) },
			"shared":     func(int) error { return applock.WithAppLock(w.db, "hot", nothing, applock.Shared) },
			"every mode": func(worker int) error { return applock.WithAppLock(w.db, "hot", nothing, applock.Mode(worker%5)) },
			"with other names": func(worker int) error {
				return applock.WithAppLock(w.db, "hot", nothing, applock.Shared, applock.Also(applock.Name("own", worker), applock.Exclusive))
			},
			"scope": func(int) error {
				return w.db.Scopes(applock.Lock("hot")).Model(&counter{ID: 1}).Update("total", 1).Error
			},
		} {
			pool.SetMaxOpenConns(3)
			release := w.hold(w.rival, "hot")
			var all sync.WaitGroup
			for worker := range waiters {
				all.Go(func() { assert.NoError(w, wait(worker), name) })
			}
			w.awaitWaiters(w.db, "hot", waiters)
			assert.NoError(w, applock.WithAppLock(w.db, "cold", nothing), name)
			assert.LessOrEqual(w, w.Waiters(w), 2, name)
			release()
			all.Wait()
		}
	}, servers...)
}

func TestQueueIsFirstComeFirstServed(t *testing.T) {
	each(t, func(w *world) {
		release := w.hold(w.rival, "a")
		served := make(chan int, 8)
		var all sync.WaitGroup
		for i := range cap(served) {
			all.Go(func() {
				assert.NoError(w, applock.WithAppLock(w.db, "a", func(*gorm.DB) error {
					served <- i
					return nil
				}))
			})
			w.awaitWaiters(w.db, "a", i+1)
		}
		release()
		all.Wait()
		for i := range cap(served) {
			assert.Equal(w, i, <-served)
		}
	})
}

func TestSharedHoldersRunTogetherWithoutLimit(t *testing.T) {
	each(t, func(w *world) {
		w.needsSharedModes()
		var inside sync.WaitGroup
		inside.Add(12)
		inParallel(12, func(int) {
			assert.NoError(w, applock.WithAppLock(w.db, "a", func(*gorm.DB) error {
				inside.Done()
				inside.Wait()
				return nil
			}, applock.Shared))
		})
	})
}

func TestSharersHeldUpByOtherNamesBlockNobody(t *testing.T) {
	each(t, func(w *world) {
		w.needsSharedModes()
		edit := func(invoice string) error {
			return applock.WithAppLock(w.db, invoice, nothing, applock.Also("tenant:7", applock.Shared))
		}
		var waiters []<-chan error
		var releases []func()
		for _, invoice := range []string{"invoice:1", "invoice:2", "tenant:7:invoice:3"} {
			releases = append(releases, w.hold(w.rival, invoice))
			waiters = append(waiters, start(func() error { return edit(invoice) }))
			w.awaitServerWaiters(len(waiters))
		}
		assert.NoError(w, edit("invoice:9"))

		// Nor once the shared name has been busy.
		releases[2]()
		require.NoError(w, <-waiters[2])
		closeMonth := w.hold(w.rival, "tenant:7")
		late := start(func() error { return edit("invoice:9") })
		w.awaitServerWaiters(3)
		closeMonth()
		assert.NoError(w, <-late)

		releases[0]()
		releases[1]()
		assert.NoError(w, errors.Join(<-waiters[0], <-waiters[1]))
	})
}

// Both callers that may wait for "a" at the server hold it already, and wait for other names.
func TestNameThatComesFreeUnnoticedIsGranted(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("does not interrupt a wait")
		w.needsSharedModes()
		var all sync.WaitGroup
		var releases []func()
		for i, name := range []string{"b", "c"} {
			releases = append(releases, w.hold(w.rival, name))
			all.Go(func() { assert.NoError(w, applock.WithAppLock(w.db, name, nothing, applock.Also("a", applock.Shared))) })
			w.awaitServerWaiters(i + 1)
		}
		ctx, giveUp := context.WithCancel(w.Context())
		defer giveUp()
		exclusive := start(func() error { return applock.WithAppLock(w.rival.WithContext(ctx), "a", w.mustNotRun) })
		w.awaitServerWaiters(3)
		late := start(func() error { return applock.WithAppLock(w.db, "a", nothing, applock.Shared) })
		w.await("the refused probe", func() bool {
			return slices.ContainsFunc(localInfo(w.db, "a"), func(i applock.LockInfo) bool { return i.Owner == "" })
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
	each(t, func(w *world) {
		const waiters = 6
		// Each runs fn while it holds "a".
		holders := map[string]func(fn func() error) error{
			"same pool": func(fn func() error) error {
				return applock.WithAppLock(w.db, "a", func(*gorm.DB) error { return fn() })
			},
			"other pool": func(fn func() error) error {
				return applock.WithAppLock(w.rival, "a", func(*gorm.DB) error { return fn() })
			},
			"session": func(fn func() error) error {
				return applock.WithSessionLock(w.db, "a", func(context.Context) error { return fn() })
			},
		}
		for holder, holdA := range holders {
			for _, mode := range []applock.Mode{applock.Exclusive, applock.Shared} {
				w.sub(holder+"/"+mode.String(), func(w *world) {
					var all sync.WaitGroup
					defer all.Wait()
					assert.NoError(w, holdA(func() error {
						for range waiters {
							all.Go(func() {
								assert.NoError(w, applock.WithAppLock(w.db, "a", nothing, mode, applock.Also("b", applock.Exclusive)))
							})
						}
						w.await("waiters", func() bool {
							forA := slices.DeleteFunc(localInfo(w.db, "a"), func(i applock.LockInfo) bool { return i.Granted })
							queuedForB := slices.DeleteFunc(localInfo(w.db, "b"), func(i applock.LockInfo) bool { return i.Owner != "" })
							return len(forA)+len(queuedForB) == waiters
						})
						return errors.Join(
							applock.WithAppLock(w.db, "b", nothing, applock.Timeout(patience/4)),
							applock.WithAppLock(w.db, "b", nothing, noWait),
							applock.WithAppLocks(w.db, []string{"a:free", "b", "c"}, nothing, applock.Timeout(patience/4)),
						)
					}))
				})
			}
		}
	}, servers...)
}

func TestSharedCallerPassesExclusiveOnesHeldUpByOtherNames(t *testing.T) {
	each(t, func(w *world) {
		w.needsSharedModes()
		releases := []func(){w.hold(w.db, "z", applock.Shared)}
		var all sync.WaitGroup
		for _, name := range numbered(4) {
			releases = append(releases, w.hold(w.rival, name))
			all.Go(func() { assert.NoError(w, applock.WithAppLocks(w.db, []string{name, "z"}, nothing)) })
		}
		w.awaitWaiters(w.db, "z", 4)
		assert.NoError(w, applock.WithAppLock(w.db, "z", nothing, applock.Shared, applock.Timeout(patience/4)))
		for _, release := range releases {
			release()
		}
		all.Wait()
	})
}

func TestErrorNamesTheStage(t *testing.T) {
	each(t, func(w *world) {
		stage := func(name string) applock.Stage {
			var refusal *applock.Error
			require.ErrorAs(w, applock.WithAppLock(w.db, name, w.mustNotRun, applock.Timeout(brief)), &refusal)
			assert.ErrorIs(w, refusal, applock.ErrTimeout)
			assert.Equal(w, name, refusal.Resource)
			return refusal.Stage
		}
		sqlDB(w, w.db).SetMaxOpenConns(1)
		release := w.hold(w.rival, "a")
		waiter := start(func() error { return applock.WithAppLock(w.db, "a", nothing) })
		w.awaitServerWaiters(1)
		assert.Equal(w, applock.StageQueue, stage("a"))
		assert.Equal(w, applock.StagePool, stage("b"))
		release()
		assert.NoError(w, <-waiter)
	}, servers...)
}

func TestRequestInATransactionSkipsTheQueue(t *testing.T) {
	each(t, func(w *world) {
		var waiter <-chan error
		require.NoError(w, applock.WithAppLock(w.db, "a", func(tx *gorm.DB) error {
			waiter = start(func() error { return applock.WithAppLocks(w.db, []string{"a", "b"}, nothing) })
			w.awaitWaiters(w.db, "a", 1)
			return applock.Acquire(tx, []string{"b"})
		}))
		assert.NoError(w, <-waiter)
	})
}
