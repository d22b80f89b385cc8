package applock_test

import (
	"context"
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
)

type hookKey struct{}

// withHook has the models' hooks call hook, with their own name.
func withHook(ctx context.Context, hook func(name string, tx *gorm.DB) error) context.Context {
	return context.WithValue(ctx, hookKey{}, hook)
}

func callHook(name string, tx *gorm.DB) error {
	if hook, ok := tx.Statement.Context.Value(hookKey{}).(func(string, *gorm.DB) error); ok {
		return hook(name, tx)
	}
	return nil
}

// note has hooks and no model locks.
type note struct {
	ID   int `gorm:"primaryKey;autoIncrement:false"`
	Text string
}

func (*note) BeforeSave(tx *gorm.DB) error   { return callHook("before", tx) }
func (*note) AfterSave(tx *gorm.DB) error    { return callHook("after", tx) }
func (*note) BeforeDelete(tx *gorm.DB) error { return callHook("before", tx) }
func (*note) AfterDelete(tx *gorm.DB) error  { return callHook("after", tx) }

func (w *world) notes() (all []note) {
	require.NoError(w, w.rival.Order("id").Find(&all).Error)
	return all
}

var configs = map[string]gorm.Config{
	"default":                {},
	"SkipDefaultTransaction": {SkipDefaultTransaction: true},
	"PrepareStmt":            {PrepareStmt: true},
}

func TestScopeLocksEveryWriteAroundItsHooks(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&note{}))
		lock := applock.Lock("a", noWait)
		writes := []func(db *gorm.DB) error{
			func(db *gorm.DB) error { return db.Scopes(lock).Create(&note{ID: 1}).Error },
			func(db *gorm.DB) error { return db.Clauses(lock).Save(&note{ID: 1, Text: "saved"}).Error },
			func(db *gorm.DB) error { return db.Scopes(lock).CreateInBatches([]note{{ID: 2}, {ID: 3}}, 1).Error },
			func(db *gorm.DB) error { return gorm.G[note](db, lock).Create(db.Statement.Context, &note{ID: 4}) },
			func(db *gorm.DB) error { return db.Model(&note{ID: 1}).Scopes(lock).Update("text", "updated").Error },
			func(db *gorm.DB) error {
				return db.Transaction(func(tx *gorm.DB) error {
					return tx.Transaction(func(tx *gorm.DB) error {
						return tx.Session(&gorm.Session{PrepareStmt: true}).Scopes(lock).Delete(&note{ID: 2}).Error
					})
				})
			},
			func(db *gorm.DB) error { return db.Scopes(lock).Exec("DELETE FROM notes").Error },
		}
		for name, config := range configs {
			hooks := 0
			db := w.configured(&config).WithContext(withHook(w.Context(), func(_ string, tx *gorm.DB) error {
				hooks++
				assert.True(w, w.busy("a"), name)
				assert.Equal(w, applock.Exclusive, w.held(tx, "a"), name)
				return nil
			}))
			for i, write := range writes {
				before, release := w.notes(), w.hold(w.rival, "a")
				assert.ErrorIs(w, write(db), applock.ErrTimeout, "%s, write %d", name, i)
				release()
				assert.Equal(w, before, w.notes())
				assert.NoError(w, write(db), "%s, write %d", name, i)
				assert.NotEqual(w, before, w.notes())
				assert.False(w, w.busy("a"))
			}
			assert.Equal(w, 14, hooks, name)
		}
	})
}

func TestScopesFormOneSortedRequest(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		var events recorder
		shared := applock.Lock("b", applock.Shared, applock.Observe(&events))
		require.NoError(w, w.db.Scopes(applock.Lock("c"), shared, shared).Clauses(applock.Lock("a")).Create(&counter{ID: 2}).Error)
		require.Len(w, events.of(applock.EventResult), 1)
		assert.Equal(w, []applock.Claim{{Resource: "a"}, {Resource: "b", Mode: applock.Shared}, {Resource: "c"}}, events.of(applock.EventResult)[0].Locks)
	})
}

func TestScopeOnReads(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		locked := w.db.Scopes(applock.Lock("a")).Session(&gorm.Session{})
		assert.ErrorIs(w, locked.Take(&counter{}).Error, applock.ErrNoTransaction)
		assert.ErrorIs(w, locked.FirstOrCreate(&counter{ID: 2}).Error, applock.ErrNoTransaction)
		assert.ErrorIs(w, locked.Raw("SELECT 1").Scan(new(int)).Error, applock.ErrNoTransaction)
		assert.ErrorIs(w, w.db.Where(applock.Lock("a")).Delete(&counter{}).Error, applock.ErrInvalid)

		tx := w.begin(w.db)
		release := w.hold(w.rival, "a")
		assert.ErrorIs(w, tx.Scopes(applock.Lock("a", noWait)).Raw("SELECT 1").Row().Scan(new(int)), applock.ErrTimeout)
		release()
		require.NoError(w, tx.Scopes(applock.Lock("a")).Take(&counter{}).Error)
		assert.True(w, w.busy("a"))
	})
}

func TestDryRunLocksNothing(t *testing.T) {
	w, peer := scripted(t, nil)
	dry := w.db.Session(&gorm.Session{DryRun: true, SkipDefaultTransaction: true})
	assert.NoError(t, dry.Scopes(applock.Lock("a")).Take(&counter{}).Error)
	assert.NoError(t, applock.WithAppLock(dry, "a", func(tx *gorm.DB) error { return tx.Model(&line{ID: 1}).Update("amount", 1).Error }))
	assert.Empty(t, peer.Requests())
}

// lockedWrites are a write under a scope and one under a model lock, both of "invoice:1".
func lockedWrites(w *world) []func(db *gorm.DB) error {
	require.NoError(w, w.db.Migrator().CreateTable(&note{}, &line{}))
	return []func(db *gorm.DB) error{
		func(db *gorm.DB) error { return db.Scopes(applock.Lock("invoice:1")).Create(&note{ID: 1}).Error },
		func(db *gorm.DB) error { return db.Create(&line{ID: 1, InvoiceID: ptr(1)}).Error },
	}
}

func TestLockedWriteKeepsItsLockToTheOuterCommit(t *testing.T) {
	each(t, func(w *world) {
		for _, write := range lockedWrites(w) {
			tx := w.begin(w.db)
			require.NoError(w, write(tx))
			assert.True(w, w.busy("invoice:1"))
			require.NoError(w, tx.Commit().Error)
			assert.False(w, w.busy("invoice:1"))
		}
	})
}

func TestFailingHookLeavesNothing(t *testing.T) {
	failures := maps.Clone(exits)
	failures[ending{returned: true}] = func() {}
	each(t, func(w *world) {
		writes := lockedWrites(w)
		for _, config := range configs {
			db := w.configured(&config)
			for _, write := range writes {
				for _, when := range []string{"before", "after"} {
					for want, fail := range failures {
						got := endingOf(func() {
							assert.ErrorIs(w, write(db.WithContext(withHook(w.Context(), func(name string, _ *gorm.DB) error {
								if name != when {
									return nil
								}
								assert.True(w, w.busy("invoice:1"))
								fail()
								return errBoom
							}))), errBoom)
						})
						assert.Equal(w, want, got)
						assert.False(w, w.busy("invoice:1"))
						assert.Zero(w, sqlDB(w, db).Stats().InUse)
					}
				}
			}
		}
		assert.Empty(w, w.notes())
	})
}

func TestPanicInAnotherPluginsCallbackIsCleanedUpInTheEnd(t *testing.T) {
	each(t, func(w *world) {
		write := lockedWrites(w)[0]
		require.NoError(w, w.db.Callback().Create().Before("gorm:create").Register("test:panic", func(*gorm.DB) { panic(errBoom) }))
		assert.PanicsWithValue(w, errBoom, func() { _ = write(w.db) })
		w.await("the rollback", func() bool {
			runtime.GC()
			return !w.busy("invoice:1")
		})
	})
}

func TestScopeRetryDoesNotRepeatHooks(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&note{}))
		release := w.hold(w.rival, "a")
		var events recorder
		var hooks []string
		db := w.db.WithContext(withHook(w.Context(), func(name string, _ *gorm.DB) error {
			hooks = append(hooks, name)
			return applock.ErrDeadlock
		}))
		done := start(func() error {
			return db.Scopes(applock.Lock("a", noWait, applock.Retry(100), applock.Observe(&events))).Create(&note{ID: 1}).Error
		})
		w.await("a retry", func() bool { return len(events.of(applock.EventRetry)) > 0 })
		release()
		assert.ErrorIs(w, <-done, applock.ErrDeadlock)
		assert.Equal(w, []string{"before"}, hooks)
	})
}

func TestResolverKeepsLockAndWriteOnOneSource(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("keeps all T-SQL databases in one lock space")
		source, replica := newWorld(w.T, testdb.New(w, w.Engine)), testdb.New(w, w.Engine)
		writes := lockedWrites(source)
		for _, resolverFirst := range []bool{true, false} {
			for _, config := range configs {
				resolver := dbresolver.Register(dbresolver.Config{
					Sources: []gorm.Dialector{source.Dialector()}, Replicas: []gorm.Dialector{replica.Dialector()},
				}, &note{}, &line{}, "billing")
				db, plugins := w.Open(w, &config), []gorm.Plugin{applock.New(), resolver}
				if resolverFirst {
					plugins[0], plugins[1] = plugins[1], plugins[0]
				}
				require.NoError(w, db.Use(plugins[0]))
				require.NoError(w, db.Use(plugins[1]))

				checks := 0
				check := func(_ string, tx *gorm.DB) error {
					checks++
					assert.Equal(w, applock.Exclusive, w.held(tx, "invoice:1"))
					assert.True(w, source.busy("invoice:1"))
					assert.False(w, w.busy("invoice:1"))
					return nil
				}
				db = db.WithContext(withHook(w.Context(), check))
				for _, write := range writes {
					require.NoError(w, write(db))
				}
				require.NoError(w, applock.WithRecordLock(db, &line{ID: 1}, func(tx *gorm.DB) error { return tx.Where("amount = 0").Delete(&line{}).Error }))
				require.NoError(w, applock.WithAppLock(db.Clauses(dbresolver.Use("billing")), "invoice:1", func(tx *gorm.DB) error {
					return tx.Delete(&note{ID: 1}).Error
				}))
				assert.Equal(w, 8, checks)
				require.NoError(w, resolver.Call(func(pool gorm.ConnPool) error { return pool.(interface{ Close() error }).Close() }))
			}
		}
	})
}

func TestPanicFreesALockTakenInGORMsOwnTransaction(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&note{}))
		db := w.db.WithContext(withHook(w.Context(), func(_ string, tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			panic(errBoom)
		}))
		assert.PanicsWithValue(w, errBoom, func() { db.Create(&note{ID: 1}) })
		assert.False(w, w.busy("a"))
	})
}

func TestChangedCallbacksNeverTurnLockingOff(t *testing.T) {
	each(t, func(w *world) {
		writes := lockedWrites(w)
		replacement := callbacks.Create(&callbacks.Config{CreateClauses: []string{"RETURNING"}})
		for name, change := range map[string]func(db *gorm.DB) error{
			"begin removed":  func(db *gorm.DB) error { return db.Callback().Create().Remove("gorm:begin_transaction") },
			"commit removed": func(db *gorm.DB) error { return db.Callback().Create().Remove("gorm:commit_or_rollback_transaction") },
			"SQL replaced":   func(db *gorm.DB) error { return db.Callback().Create().Replace("gorm:create", replacement) },
		} {
			db := w.pool(noWait)
			require.NoError(w, change(db))
			release := w.hold(w.rival, "invoice:1")
			for _, write := range writes {
				assert.Regexp(w, "^applock: (timed out|unsupported)", write(db), name)
			}
			release()
			if name == "commit removed" {
				assert.NoError(w, writes[0](db))
				assert.Len(w, w.notes(), 1)
			} else {
				assert.ErrorIs(w, writes[1](db), applock.ErrUnsupported, name)
			}
		}
	}, testdb.Postgres)
}

func TestOtherPluginsCallbacksRunUnderTheLock(t *testing.T) {
	each(t, func(w *world) {
		write := lockedWrites(w)[0]
		for name, config := range configs {
			db, calls := w.Open(w, &config), 0
			check := func(*gorm.DB) {
				calls++
				assert.True(w, w.busy("invoice:1"), name)
			}
			create := db.Callback().Create()
			require.NoError(w, create.After("gorm:after_create").Before("gorm:commit_or_rollback_transaction").Register("test:audit", func(db *gorm.DB) {
				check(db)
				_ = db.AddError(errBoom)
			}))
			require.NoError(w, db.Use(applock.New()))
			require.NoError(w, create.Before("gorm:before_create").Register("test:validate", check))
			assert.ErrorIs(w, write(db), errBoom)
			assert.Equal(w, 2, calls)
			assert.Empty(w, w.notes())
		}
	})
}
