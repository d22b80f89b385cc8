package transaction_test

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
)

// eachJoining runs test with a pool of one under JoinContext, in each way to open that.
func eachJoining(t *testing.T, test func(w *world.World)) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		for _, way := range []string{"plain", "Connector", "PrepareStmt", "resolver first", "resolver last", "Connector, PrepareStmt, resolver last"} {
			w.Sub(way, func(w *world.World) {
				require.NoError(w, w.Rival.Exec("DELETE FROM counters").Error)
				require.NoError(w, w.Rival.Create(&world.Counter{ID: 1}).Error)
				w.DB = openJoining(w, way)
				test(w)
			})
		}
	})
}

func openJoining(w *world.World, way string) *gorm.DB {
	d := *w.Database
	if strings.Contains(way, "Connector") {
		d.Wrap = applock.Connector
	}
	db := d.Open(w, &gorm.Config{PrepareStmt: strings.Contains(way, "PrepareStmt")})
	plugins := []gorm.Plugin{applock.New(applock.JoinContext(), applock.Timeout(world.Patience))}
	if strings.Contains(way, "resolver") {
		resolver := dbresolver.Register(dbresolver.Config{Sources: []gorm.Dialector{d.Dialector()}, Replicas: []gorm.Dialector{d.Dialector()}})
		plugins = append(plugins, resolver.SetMaxOpenConns(1))
		closeResolver(w, resolver)
	}
	if strings.Contains(way, "resolver first") {
		slices.Reverse(plugins)
	}
	for _, plugin := range plugins {
		require.NoError(w, db.Use(plugin))
	}
	world.SQLDB(w, db).SetMaxOpenConns(1)
	return db
}

func closeResolver(w *world.World, resolver *dbresolver.DBResolver) {
	w.Cleanup(func() {
		assert.NoError(w, resolver.Call(func(pool gorm.ConnPool) error { return pool.(interface{ Close() error }).Close() }))
	})
}

func ids(w *world.World, db *gorm.DB) (all []int) {
	require.NoError(w, db.Model(&world.Counter{}).Order("id").Pluck("id", &all).Error)
	return all
}

// add is a repository's method, which knows only the context.
func add(ctx context.Context, db *gorm.DB, id int) error {
	return db.WithContext(ctx).Create(&world.Counter{ID: id}).Error
}

func TestEveryStatementJoinsTheContextsTransaction(t *testing.T) {
	eachJoining(t, func(w *world.World) {
		for _, result := range []error{world.ErrBoom, nil} {
			var log commitLog
			require.Equal(w, result, applock.Run(w.Context(), w.DB, "a", func(ctx context.Context) error {
				db, counters := w.DB.WithContext(ctx), gorm.G[world.Counter](w.DB)
				require.NoError(w, world.Increment(db))
				require.NoError(w, add(ctx, w.DB, 2))
				require.NoError(w, counters.Create(ctx, &world.Counter{ID: 3}))
				require.NoError(w, db.Exec("INSERT INTO counters VALUES (4, 0)").Error)
				require.NoError(w, db.CreateInBatches([]world.Counter{{ID: 5}, {ID: 6}}, 1).Error)
				require.NoError(w, db.Scopes(applock.Lock("c")).Delete(&world.Counter{ID: 6}).Error)
				var scanned, row int
				require.NoError(w, db.Raw("SELECT COUNT(*) FROM counters").Scan(&scanned).Error)
				require.NoError(w, db.Raw("SELECT COUNT(*) FROM counters").Row().Scan(&row))
				found, err := counters.Find(ctx)
				require.NoError(w, err)
				assert.Equal(w, []int{5, 5, 5, 5}, []int{scanned, row, len(found), len(ids(w, db.Clauses(dbresolver.Read)))})
				require.NoError(w, applock.Acquire(db, []string{"d"}))
				assert.Equal(w, []bool{true, true, true, true}, []bool{w.Busy("a"), w.Busy("b"), w.Busy("c"), w.Busy("d")})
				log.add(w, db, "ran")
				return result
			}, applock.Also("b", applock.Exclusive)))
			assert.Equal(w, result == nil, len(log) == 1)
			assert.Equal(w, map[error][]int{world.ErrBoom: {1}, nil: {1, 2, 3, 4, 5}}[result], ids(w, w.Rival))
			assert.False(w, w.Busy("d"))
		}
	})
}

func TestTransactionsNestInTheContextsTransaction(t *testing.T) {
	eachJoining(t, func(w *world.World) {
		var log commitLog
		require.NoError(w, applock.WithAppLock(w.DB, "a", func(outer *gorm.DB) error {
			ctx := outer.Statement.Context
			db := w.DB.WithContext(ctx)
			for i, nest := range []func(func(context.Context) error) error{
				func(fn func(context.Context) error) error { return applock.Run(ctx, w.DB, "b", fn) },
				func(fn func(context.Context) error) error {
					return db.Transaction(func(*gorm.DB) error { return fn(ctx) })
				},
				func(fn func(context.Context) error) error {
					return db.Clauses(dbresolver.Write).Transaction(func(tx *gorm.DB) error {
						return tx.Transaction(func(*gorm.DB) error { return fn(ctx) })
					})
				},
			} {
				for id, result := range map[int]error{10 + i: nil, 20 + i: world.ErrBoom} {
					require.Equal(w, result, nest(func(ctx context.Context) error {
						log.add(w, w.DB.WithContext(ctx), strconv.Itoa(id))
						return cmp.Or(add(ctx, w.DB, id), result)
					}))
				}
			}
			tx := db.Begin()
			require.NoError(w, tx.Create(&world.Counter{ID: 13}).Error)
			require.NoError(w, tx.Commit().Error)
			assert.ErrorIs(w, tx.Rollback().Error, sql.ErrTxDone)
			assert.Empty(w, log)
			return nil
		}))
		assert.Equal(w, []int{1, 10, 11, 12, 13}, ids(w, w.Rival))
		assert.Equal(w, commitLog{"10", "11", "12"}, log)
	})
}

func TestContextOfAnEndedTransactionRunsNothing(t *testing.T) {
	eachJoining(t, func(w *world.World) {
		var ctx context.Context
		require.NoError(w, applock.Run(w.Context(), w.DB, "a", func(inner context.Context) error { ctx = inner; return nil }))
		db := w.DB.WithContext(ctx)
		for i, err := range []error{
			add(ctx, w.DB, 2), db.Take(&world.Counter{}).Error, db.Exec("DELETE FROM counters").Error, db.Raw("SELECT 1").Row().Scan(new(int)),
			db.Transaction(w.MustNotRun), applock.WithAppLock(db, "a", w.MustNotRun), applock.AfterCommit(db, func() {}),
			applock.Run(ctx, w.DB, "a", func(context.Context) error { return w.MustNotRun(nil) }), outbox.Add(db, outbox.Message{Topic: "t"}),
		} {
			assert.ErrorIs(w, err, sql.ErrTxDone, i)
			assert.ErrorContains(w, err, "Detach", i)
		}
		require.NoError(w, add(applock.Detach(ctx), w.DB, 3))
		assert.Equal(w, []int{1, 3}, ids(w, w.Rival))
	})
}

func TestGoroutinesShareTheContextsTransaction(t *testing.T) {
	eachJoining(t, func(w *world.World) {
		require.NoError(w, applock.Run(w.Context(), w.DB, "a", func(ctx context.Context) error {
			db := w.DB.WithContext(ctx)
			world.InParallel(4, func(worker int) {
				for n := range 5 {
					id, found := 100+10*worker+n, 0
					assert.NoError(w, add(ctx, w.DB, id))
					assert.Contains(w, ids(w, db), id)
					assert.NoError(w, db.Raw("SELECT id FROM counters WHERE id = ?", id).Scan(&found).Error)
					assert.NoError(w, db.Raw("SELECT id + ? FROM counters WHERE id = 1", found-1).Row().Scan(&found))
					assert.Equal(w, id, found)
					assert.NoError(w, applock.Acquire(db, []string{strconv.Itoa(id)}))
				}
			})
			return nil
		}))
		assert.Len(w, ids(w, w.Rival), 21)
	})
}

func TestNestedRollbackNeverSilentlyUndoesAnotherGoroutinesWrite(t *testing.T) {
	eachJoining(t, func(w *world.World) {
		for _, nest := range []func(context.Context, func() error) error{
			func(ctx context.Context, fn func() error) error {
				return applock.Run(ctx, w.DB, "b", func(context.Context) error { return fn() })
			},
			func(ctx context.Context, fn func() error) error {
				return w.DB.WithContext(ctx).Transaction(func(*gorm.DB) error { return fn() })
			},
		} {
			assert.ErrorContains(w, applock.Run(w.Context(), w.DB, "a", func(ctx context.Context) error {
				require.NoError(w, add(ctx, w.DB, 2))
				assert.ErrorIs(w, nest(ctx, func() error {
					require.NoError(w, <-world.Start(func() error { return add(ctx, w.DB, 3) }))
					return world.ErrBoom
				}), world.ErrBoom)
				return nil
			}), "another goroutine")
			assert.Equal(w, []int{1}, ids(w, w.Rival))
		}
	})
}

func TestStatementBesideOpenRowsGetsAClearError(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		db := w.Pool(applock.JoinContext())
		require.NoError(w, applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
			rows, err := db.WithContext(ctx).Model(&world.Counter{}).Rows()
			require.NoError(w, err)
			if err := add(ctx, db, 2); w.Engine == testdb.SQLite {
				assert.NoError(w, err)
			} else {
				assert.ErrorContains(w, err, "rows open")
			}
			assert.True(w, rows.Next())
			require.NoError(w, rows.Close())
			return add(ctx, db, 3)
		}))
		assert.Contains(w, ids(w, w.Rival), 3)
	})
}

func TestContextLeavesAnotherDatabaseAlone(t *testing.T) {
	world.Each(t, func(w *world.World) {
		other := world.New(w.T, testdb.New(w.T, w.Engine))
		w.CreateCounter()
		other.CreateCounter()
		require.NoError(w, other.Rival.Migrator().CreateTable(&world.Note{}))
		db, otherDB := w.Pool(applock.JoinContext()), other.Pool(applock.JoinContext())
		resolver := dbresolver.Register(dbresolver.Config{Sources: []gorm.Dialector{other.Dialector()}}, &world.Note{})
		require.NoError(w, db.Use(resolver))
		closeResolver(w, resolver)
		require.ErrorIs(w, applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
			require.NoError(w, add(ctx, otherDB, 2))
			require.NoError(w, db.WithContext(ctx).Create(&world.Note{ID: 1}).Error)
			require.NoError(w, applock.Run(ctx, otherDB, "b", func(ctx context.Context) error {
				return errors.Join(add(ctx, otherDB, 3), add(ctx, db, 3))
			}))
			return world.ErrBoom
		}), world.ErrBoom)
		assert.Equal(w, []int{1}, ids(w, w.Rival))
		assert.Equal(w, []int{1, 2, 3}, ids(w, other.Rival))
		assert.NoError(w, other.Rival.Take(&world.Note{}).Error)
	})
}

func TestAfterCommitWorksInACallersTransactionUnderJoinContext(t *testing.T) {
	eachJoining(t, func(w *world.World) {
		var log commitLog
		for _, result := range []error{world.ErrBoom, nil} {
			require.Equal(w, result, w.DB.Transaction(func(tx *gorm.DB) error {
				log.add(w, tx, fmt.Sprint(result))
				require.NoError(w, applock.Run(w.Context(), tx, "a", func(ctx context.Context) error { return world.Increment(w.DB.WithContext(ctx)) }))
				return result
			}))
			assert.False(w, w.Busy("a"))
		}
		assert.Equal(w, commitLog{"<nil>"}, log)
		assert.Equal(w, 1, w.Total())
	})
}

func TestHookOfALockedWriteHasTheTransactionInItsContext(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, w.Rival.Migrator().CreateTable(&hookedRow{}))
		db := openJoining(w, "plain")
		require.ErrorIs(w, db.Create(&lockedHookedRow{ID: 1, Hook: func(tx *gorm.DB) error {
			return cmp.Or(add(tx.Statement.Context, db, 2), world.ErrBoom)
		}}).Error, world.ErrBoom)
		assert.Equal(w, []int{1}, ids(w, w.Rival))
	})
}

func TestOnceAndTheOutboxJoinTheContextsTransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, errors.Join(once.Migrate(w.Rival), outbox.Migrate(w.Rival)))
		db := openJoining(w, "plain")
		for _, result := range []error{world.ErrBoom, nil} {
			require.Equal(w, result, applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
				_, replayed, err := once.Do(db.WithContext(ctx), once.Op{Resource: "b", ID: "1"}, func(tx *gorm.DB) (int, error) {
					joined := db.WithContext(tx.Statement.Context)
					return 0, errors.Join(world.Increment(joined), outbox.Add(joined, outbox.Message{Topic: "t"}))
				})
				assert.False(w, replayed)
				return cmp.Or(err, result)
			}))
		}
		var messages int64
		require.NoError(w, w.Rival.Table("applock_outbox").Count(&messages).Error)
		assert.Equal(w, []int{1, 1}, []int{w.Total(), int(messages)})
	})
}

func TestCancelJoinsTheContextsTransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, outbox.Migrate(w.Rival))
		require.NoError(w, w.Rival.Transaction(func(tx *gorm.DB) error { return outbox.Add(tx, outbox.Message{ID: "reminder"}) }))
		db := openJoining(w, "plain")
		for _, result := range []error{world.ErrBoom, nil} {
			require.Equal(w, result, applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
				canceled, err := outbox.Cancel(db.WithContext(ctx), "reminder")
				assert.True(w, canceled)
				return cmp.Or(err, result)
			}))
		}
		stats, err := outbox.Backlog(w.Rival)
		require.NoError(w, err)
		assert.Zero(w, stats.Pending)
	})
}

type (
	ownTxKey struct{}
	userKey  struct{}
)

func TestBindContextServesAServicesOwnKey(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		db := w.Pool(applock.BindContext(func(ctx context.Context, tx *gorm.DB) context.Context { return context.WithValue(ctx, ownTxKey{}, tx) }))
		world.SQLDB(w, db).SetMaxOpenConns(1)
		increment := func(ctx context.Context) error {
			return world.Increment(ctx.Value(ownTxKey{}).(*gorm.DB).WithContext(ctx))
		}
		outer, cancel := context.WithTimeout(context.WithValue(w.Context(), userKey{}, []string{"ann"}), world.Patience)
		defer cancel()
		for _, result := range []error{world.ErrBoom, nil} {
			require.Equal(w, result, applock.Run(outer, db.Where("id = 7"), "a", func(ctx context.Context) error {
				require.NoError(w, increment(ctx))
				require.NoError(w, applock.Run(ctx, db, "a", func(ctx context.Context) error {
					detached := applock.Detach(ctx)
					_, limited := detached.Deadline()
					assert.Equal(w, []any{nil, []string{"ann"}, true}, []any{detached.Value(ownTxKey{}), detached.Value(userKey{}), limited})
					return increment(ctx)
				}))
				return result
			}))
		}
		assert.Equal(w, 2, w.Total())
	})
}

func TestWithoutAnOptionNoContextHasATransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		mustNotRun := func(context.Context) error { return w.MustNotRun(nil) }
		assert.ErrorIs(w, applock.Run(w.Context(), w.DB, "a", mustNotRun), applock.ErrInvalid)
		assert.ErrorIs(w, applock.Run(w.Context(), w.Pool(applock.JoinContext()), "a", nil), applock.ErrInvalid)
		assert.ErrorIs(w, applock.WithAppLock(w.DB, "a", w.MustNotRun, applock.JoinContext()), applock.ErrInvalid)
		assert.ErrorIs(w, w.Open(w).Use(applock.New(applock.BindContext(nil))), applock.ErrInvalid)
		require.NoError(w, applock.WithAppLock(w.DB.WithContext(w.Context()), "a", func(tx *gorm.DB) error {
			assert.Equal(w, w.Context(), tx.Statement.Context)
			return nil
		}))
	}, testdb.SQLite)
}

func TestWorkersThatPassOnlyAContextLoseNoUpdate(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		pools := []*gorm.DB{openJoining(w, "plain"), openJoining(w, "PrepareStmt"), openJoining(w, "Connector")}
		world.InParallel(6, func(worker int) {
			db := pools[worker%len(pools)]
			for range 10 {
				assert.NoError(w, applock.Run(w.Context(), db, "a", func(ctx context.Context) error { return world.Increment(db.WithContext(ctx)) }))
			}
		})
		assert.Equal(w, 60, w.Total())
	})
}
