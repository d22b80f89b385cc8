package core_test

import (
	"maps"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/callbacks"
	"gorm.io/plugin/dbresolver"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func storedNotes(w *world.World) (all []world.Note) {
	require.NoError(w, w.Rival.Order("id").Find(&all).Error)
	return all
}

var configs = map[string]gorm.Config{
	"default":                {},
	"SkipDefaultTransaction": {SkipDefaultTransaction: true},
	"PrepareStmt":            {PrepareStmt: true},
}

func TestScopeLocksEveryWriteAroundItsHooks(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&world.Note{}))
		lock := applock.Lock("a", world.NoWait)
		writes := []func(db *gorm.DB) error{
			func(db *gorm.DB) error { return db.Scopes(lock).Create(&world.Note{ID: 1}).Error },
			func(db *gorm.DB) error { return db.Clauses(lock).Save(&world.Note{ID: 1, Text: "saved"}).Error },
			func(db *gorm.DB) error {
				return db.Scopes(lock).CreateInBatches([]world.Note{{ID: 2}, {ID: 3}}, 1).Error
			},
			func(db *gorm.DB) error {
				return gorm.G[world.Note](db, lock).Create(db.Statement.Context, &world.Note{ID: 4})
			},
			func(db *gorm.DB) error {
				return db.Model(&world.Note{ID: 1}).Scopes(lock).Update("text", "updated").Error
			},
			func(db *gorm.DB) error {
				return db.Transaction(func(tx *gorm.DB) error {
					return tx.Transaction(func(tx *gorm.DB) error {
						return tx.Session(&gorm.Session{PrepareStmt: true}).Scopes(lock).Delete(&world.Note{ID: 2}).Error
					})
				})
			},
			func(db *gorm.DB) error { return db.Scopes(lock).Exec("DELETE FROM notes").Error },
		}
		for name, config := range configs {
			hooks := 0
			db := w.Configured(&config).WithContext(world.WithHook(w.Context(), func(_ string, tx *gorm.DB) error {
				hooks++
				assert.True(w, w.Busy("a"), name)
				assert.Equal(w, applock.Exclusive, w.Held(tx, "a"), name)
				return nil
			}))
			for i, write := range writes {
				before, release := storedNotes(w), w.Hold(w.Rival, "a")
				assert.ErrorIs(w, write(db), applock.ErrTimeout, "%s, write %d", name, i)
				release()
				assert.Equal(w, before, storedNotes(w))
				assert.NoError(w, write(db), "%s, write %d", name, i)
				assert.NotEqual(w, before, storedNotes(w))
				assert.False(w, w.Busy("a"))
			}
			assert.Equal(w, 14, hooks, name)
		}
	})
}

func TestScopesFormOneSortedRequest(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		var events world.Recorder
		shared := applock.Lock("b", applock.Shared, applock.Observe(&events))
		require.NoError(w, w.DB.Scopes(applock.Lock("c"), shared, shared).Clauses(applock.Lock("a")).Create(&world.Counter{ID: 2}).Error)
		require.Len(w, events.Of(applock.EventResult), 1)
		assert.Equal(w, []applock.Claim{{Resource: "a"}, {Resource: "b", Mode: applock.Shared}, {Resource: "c"}}, events.Of(applock.EventResult)[0].Locks)
	})
}

func TestScopeOnReads(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		locked := w.DB.Scopes(applock.Lock("a")).Session(&gorm.Session{})
		assert.ErrorIs(w, locked.Take(&world.Counter{}).Error, applock.ErrNoTransaction)
		assert.ErrorIs(w, locked.FirstOrCreate(&world.Counter{ID: 2}).Error, applock.ErrNoTransaction)
		assert.ErrorIs(w, locked.Raw("SELECT 1").Scan(new(int)).Error, applock.ErrNoTransaction)
		assert.ErrorIs(w, w.DB.Where(applock.Lock("a")).Delete(&world.Counter{}).Error, applock.ErrInvalid)

		tx := w.Begin(w.DB)
		release := w.Hold(w.Rival, "a")
		assert.ErrorIs(w, tx.Scopes(applock.Lock("a", world.NoWait)).Raw("SELECT 1").Row().Scan(new(int)), applock.ErrTimeout)
		release()
		require.NoError(w, tx.Scopes(applock.Lock("a")).Take(&world.Counter{}).Error)
		assert.True(w, w.Busy("a"))
	})
}

func TestDryRunLocksNothing(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	dry := w.DB.Session(&gorm.Session{DryRun: true, SkipDefaultTransaction: true})
	assert.NoError(t, dry.Scopes(applock.Lock("a")).Take(&world.Counter{}).Error)
	assert.NoError(t, applock.WithAppLock(dry, "a", func(tx *gorm.DB) error { return tx.Model(&world.Line{ID: 1}).Update("amount", 1).Error }))
	assert.Empty(t, peer.Requests())
}

// lockedWrites are a write under a scope and one under a model lock, both of "invoice:1".
func lockedWrites(w *world.World) []func(db *gorm.DB) error {
	require.NoError(w, w.DB.Migrator().CreateTable(&world.Note{}, &world.Line{}))
	return []func(db *gorm.DB) error{
		func(db *gorm.DB) error { return db.Scopes(applock.Lock("invoice:1")).Create(&world.Note{ID: 1}).Error },
		func(db *gorm.DB) error { return db.Create(&world.Line{ID: 1, InvoiceID: world.Ptr(1)}).Error },
	}
}

func TestLockedWriteKeepsItsLockToTheOuterCommit(t *testing.T) {
	world.Each(t, func(w *world.World) {
		for _, write := range lockedWrites(w) {
			tx := w.Begin(w.DB)
			require.NoError(w, write(tx))
			assert.True(w, w.Busy("invoice:1"))
			require.NoError(w, tx.Commit().Error)
			assert.False(w, w.Busy("invoice:1"))
		}
	})
}

func TestFailingHookLeavesNothing(t *testing.T) {
	failures := maps.Clone(world.Exits)
	failures[world.Ending{Returned: true}] = func() {}
	world.Each(t, func(w *world.World) {
		writes := lockedWrites(w)
		for _, config := range configs {
			db := w.Configured(&config)
			for _, write := range writes {
				for _, when := range []string{"before", "after"} {
					for want, fail := range failures {
						got := world.EndingOf(func() {
							assert.ErrorIs(w, write(db.WithContext(world.WithHook(w.Context(), func(name string, _ *gorm.DB) error {
								if name != when {
									return nil
								}
								assert.True(w, w.Busy("invoice:1"))
								fail()
								return world.ErrBoom
							}))), world.ErrBoom)
						})
						assert.Equal(w, want, got)
						assert.False(w, w.Busy("invoice:1"))
						assert.Zero(w, world.SQLDB(w, db).Stats().InUse)
					}
				}
			}
		}
		assert.Empty(w, storedNotes(w))
	})
}

func TestPanicInAnotherPluginsCallbackIsCleanedUpInTheEnd(t *testing.T) {
	world.Each(t, func(w *world.World) {
		write := lockedWrites(w)[0]
		require.NoError(w, w.DB.Callback().Create().Before("gorm:create").Register("test:panic", func(*gorm.DB) { panic(world.ErrBoom) }))
		assert.PanicsWithValue(w, world.ErrBoom, func() { _ = write(w.DB) })
		w.Await("the rollback", func() bool {
			runtime.GC()
			return !w.Busy("invoice:1")
		})
	})
}

func TestScopeRetryDoesNotRepeatHooks(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&world.Note{}))
		release := w.Hold(w.Rival, "a")
		var events world.Recorder
		var hooks []string
		db := w.DB.WithContext(world.WithHook(w.Context(), func(name string, _ *gorm.DB) error {
			hooks = append(hooks, name)
			return applock.ErrDeadlock
		}))
		done := world.Start(func() error {
			return db.Scopes(applock.Lock("a", world.NoWait, applock.Retry(100), applock.Observe(&events))).Create(&world.Note{ID: 1}).Error
		})
		w.Await("a retry", func() bool { return len(events.Of(applock.EventRetry)) > 0 })
		release()
		assert.ErrorIs(w, <-done, applock.ErrDeadlock)
		assert.Equal(w, []string{"before"}, hooks)
	})
}

func TestResolverKeepsLockAndWriteOnOneSource(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("keeps all T-SQL databases in one lock space")
		source, replica := world.New(w.T, testdb.New(w, w.Engine)), testdb.New(w, w.Engine)
		writes := lockedWrites(source)
		for _, resolverFirst := range []bool{true, false} {
			for _, config := range configs {
				resolver := dbresolver.Register(dbresolver.Config{
					Sources: []gorm.Dialector{source.Dialector()}, Replicas: []gorm.Dialector{replica.Dialector()},
				}, &world.Note{}, &world.Line{}, "billing")
				db, plugins := w.Open(w, &config), []gorm.Plugin{applock.New(), resolver}
				if resolverFirst {
					plugins[0], plugins[1] = plugins[1], plugins[0]
				}
				require.NoError(w, db.Use(plugins[0]))
				require.NoError(w, db.Use(plugins[1]))

				checks := 0
				check := func(_ string, tx *gorm.DB) error {
					checks++
					assert.Equal(w, applock.Exclusive, w.Held(tx, "invoice:1"))
					assert.True(w, source.Busy("invoice:1"))
					assert.False(w, w.Busy("invoice:1"))
					return nil
				}
				db = db.WithContext(world.WithHook(w.Context(), check))
				for _, write := range writes {
					require.NoError(w, write(db))
				}
				require.NoError(w, applock.WithRecordLock(db, &world.Line{ID: 1}, func(tx *gorm.DB) error { return tx.Where("amount = 0").Delete(&world.Line{}).Error }))
				require.NoError(w, applock.WithAppLock(db.Clauses(dbresolver.Use("billing")), "invoice:1", func(tx *gorm.DB) error {
					return tx.Delete(&world.Note{ID: 1}).Error
				}))
				assert.Equal(w, 8, checks)
				require.NoError(w, resolver.Call(func(pool gorm.ConnPool) error { return pool.(interface{ Close() error }).Close() }))
			}
		}
	})
}

func TestPanicFreesALockTakenInGORMsOwnTransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&world.Note{}))
		db := w.DB.WithContext(world.WithHook(w.Context(), func(_ string, tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			panic(world.ErrBoom)
		}))
		assert.PanicsWithValue(w, world.ErrBoom, func() { db.Create(&world.Note{ID: 1}) })
		assert.False(w, w.Busy("a"))
	})
}

func TestChangedCallbacksNeverTurnLockingOff(t *testing.T) {
	world.Each(t, func(w *world.World) {
		writes := lockedWrites(w)
		replacement := callbacks.Create(&callbacks.Config{CreateClauses: []string{"RETURNING"}})
		for name, change := range map[string]func(db *gorm.DB) error{
			"begin removed":  func(db *gorm.DB) error { return db.Callback().Create().Remove("gorm:begin_transaction") },
			"commit removed": func(db *gorm.DB) error { return db.Callback().Create().Remove("gorm:commit_or_rollback_transaction") },
			"SQL replaced":   func(db *gorm.DB) error { return db.Callback().Create().Replace("gorm:create", replacement) },
		} {
			db := w.Pool(world.NoWait)
			require.NoError(w, change(db))
			release := w.Hold(w.Rival, "invoice:1")
			for _, write := range writes {
				assert.Regexp(w, "^applock: (timed out|unsupported)", write(db), name)
			}
			release()
			if name == "commit removed" {
				assert.NoError(w, writes[0](db))
				assert.Len(w, storedNotes(w), 1)
			} else {
				assert.ErrorIs(w, writes[1](db), applock.ErrUnsupported, name)
			}
		}
	}, testdb.Postgres)
}

func TestOtherPluginsCallbacksRunUnderTheLock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		write := lockedWrites(w)[0]
		for name, config := range configs {
			db, calls := w.Open(w, &config), 0
			check := func(*gorm.DB) {
				calls++
				assert.True(w, w.Busy("invoice:1"), name)
			}
			create := db.Callback().Create()
			require.NoError(w, create.After("gorm:after_create").Before("gorm:commit_or_rollback_transaction").Register("test:audit", func(db *gorm.DB) {
				check(db)
				_ = db.AddError(world.ErrBoom)
			}))
			require.NoError(w, db.Use(applock.New()))
			require.NoError(w, create.Before("gorm:before_create").Register("test:validate", check))
			assert.ErrorIs(w, write(db), world.ErrBoom)
			assert.Equal(w, 2, calls)
			assert.Empty(w, storedNotes(w))
		}
	})
}
