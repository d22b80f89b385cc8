package model_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/callbacks"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// inBothOrders runs test with another plugin set up before applock, and then after it.
func inBothOrders(w *world.World, config gorm.Config, install func(*gorm.DB) error, test func(w *world.World, events *world.Recorder)) {
	for _, order := range []string{"before applock", "after applock"} {
		w.Sub(order, func(w *world.World) {
			w.Seed()
			events := &world.Recorder{}
			w.DB = w.Open(w, &config)
			plugin := applock.New(applock.Timeout(world.Patience), applock.Observe(events))
			if order == "before applock" {
				require.NoError(w, errors.Join(install(w.DB), w.DB.Use(plugin)))
			} else {
				require.NoError(w, errors.Join(w.DB.Use(plugin), install(w.DB)))
			}
			test(w, events)
		})
	}
}

// installQueryCache answers each query that it has seen from memory, for ever.
func installQueryCache(db *gorm.DB) error {
	type answer struct {
		dest []byte
		rows int64
	}
	cache, query := map[string]answer{}, db.Callback().Query().Get("gorm:query")
	return db.Callback().Query().Replace("gorm:query", func(db *gorm.DB) {
		callbacks.BuildQuerySQL(db)
		key := db.Explain(db.Statement.SQL.String(), db.Statement.Vars...)
		if known, ok := cache[key]; ok && !db.DryRun {
			db.RowsAffected = known.rows
			_ = db.AddError(json.Unmarshal(known.dest, db.Statement.Dest))
		} else if query(db); db.Error == nil && !db.DryRun {
			dest, err := json.Marshal(db.Statement.Dest)
			cache[key] = answer{dest, db.RowsAffected}
			_ = db.AddError(err)
		}
	})
}

func TestQueryCacheHidesNoWriteFromALock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		inBothOrders(w, gorm.Config{}, installQueryCache, func(w *world.World, events *world.Recorder) {
			require.NoError(w, applock.Check(w.DB, &world.Line{}))
			require.NoError(w, w.DB.Take(&world.Line{}, 1).Error)
			for _, db := range []*gorm.DB{w.DB, w.Rival, w.DB} {
				l := world.Line{ID: 1}
				require.NoError(w, applock.WithRecordLock(db, &l, func(tx *gorm.DB) error { return tx.Model(&l).Update("amount", l.Amount+1).Error }))
			}
			assert.Equal(w, 13, amountOfLine(w, 1), "WithRecordLock")

			for _, db := range []*gorm.DB{w.DB, w.Rival, w.DB} {
				var batch []world.Line
				require.NoError(w, applock.LockInBatches(db.Where("id = 2"), &batch, 5, func(tx *gorm.DB) error {
					return tx.Model(&batch[0]).Update("amount", batch[0].Amount+1).Error
				}))
			}
			assert.Equal(w, 23, amountOfLine(w, 2), "LockInBatches")

			wroteRows(w, 1, w.DB.Model(&world.Line{}).Where("id = 3").Update("amount", 1))
			wroteRows(w, 1, w.Rival.Model(&world.Line{ID: 3}).Update("invoice_id", 3))
			wroteRows(w, 1, w.DB.Model(&world.Line{}).Where("id = 3").Update("amount", 2))
			assert.Contains(w, events.Granted(), "invoice:3")

			var cached world.Line
			require.NoError(w, w.DB.Take(&cached, 1).Error)
			assert.Equal(w, 10, cached.Amount, "the cache still serves other reads")
		})
	})
}

func TestConditionsFromCallbacksDecideAsInPlainGORM(t *testing.T) {
	install := func(db *gorm.DB) error {
		only := func(condition addedCondition) func(*gorm.DB) {
			return func(db *gorm.DB) { condition.ModifyStatement(db.Statement) }
		}
		return errors.Join(
			db.Callback().Query().Before("gorm:query").Register("test:filter", only("amount = 10")),
			db.Callback().Row().Before("gorm:row").Register("test:filter", only("amount = 10")),
			db.Callback().Update().Before("gorm:update").Register("test:filter", only("amount = 30")),
			db.Callback().Delete().Before("gorm:delete").Register("test:filter", only("amount = 20")))
	}
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		inBothOrders(w, gorm.Config{}, install, func(w *world.World, events *world.Recorder) {
			wroteRows(w, 1, w.DB.Model(&world.Line{}).Update("amount", 31))
			assert.Contains(w, events.Granted(), "invoice:2")
			events.Reset()
			wroteRows(w, 1, w.DB.Where("id > 0").Delete(&world.Line{}))
			assert.Contains(w, events.Granted(), "invoice:1")
			assert.Equal(w, 3, countWhere(w, &world.Line{}, "amount IN (10, 31, 40)"))
		})
	})
}

func TestCallbackAfterTheCommitSeesTheRow(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		for _, skip := range []bool{false, true} {
			var seen world.Line
			install := func(db *gorm.DB) error {
				return db.Callback().Update().After("gorm:commit_or_rollback_transaction").Register("test:publish", func(db *gorm.DB) {
					seen = world.Line{}
					_ = db.AddError(failOnStall(w, w.Rival).Take(&seen, 1).Error)
				})
			}
			w.Sub(fmt.Sprint("SkipDefaultTransaction ", skip), func(w *world.World) {
				inBothOrders(w, gorm.Config{SkipDefaultTransaction: skip}, install, func(w *world.World, _ *world.Recorder) {
					wroteRows(w, 1, w.DB.Model(&world.Line{ID: 1}).Update("amount", 11))
					assert.Equal(w, 11, seen.Amount)
				})
			})
		}
	})
}

// forwardingPool is a plugin's wrapper around the pool.
type forwardingPool struct {
	gorm.ConnPool
	db *sql.DB
}

func (p *forwardingPool) GetDBConn() (*sql.DB, error) { return p.db, nil }

func (p *forwardingPool) BeginTx(ctx context.Context, opts *sql.TxOptions) (gorm.ConnPool, error) {
	if inner, ok := p.ConnPool.(gorm.ConnPoolBeginner); ok {
		return inner.BeginTx(ctx, opts)
	}
	return p.db.BeginTx(ctx, opts)
}

func TestWrappedPoolLocksOrFailsTheCheck(t *testing.T) {
	install := func(db *gorm.DB) error {
		pool, err := db.DB()
		db.ConnPool = &forwardingPool{db.ConnPool, pool}
		db.Statement.ConnPool = db.ConnPool
		return err
	}
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		inBothOrders(w, gorm.Config{}, install, func(w *world.World, events *world.Recorder) {
			if err := applock.Check(w.DB, &world.Line{}); err != nil {
				assert.ErrorIs(w, err, applock.ErrUnsupported)
				return
			}
			wroteRows(w, 2, w.DB.Model(&world.Line{}).Where("amount < 30").Update("amount", 1))
			assert.Equal(w, []string{"invoice:1"}, events.Granted())
			assert.False(w, w.Busy("invoice:1"))
		})
	})
}

func TestCheckNamesAReplacedWriteCallback(t *testing.T) {
	config := &callbacks.Config{}
	world.Each(t, func(w *world.World) {
		for name, replace := range map[string]func(*gorm.DB) error{
			"gorm:create": func(db *gorm.DB) error {
				return db.Callback().Create().Replace("gorm:create", callbacks.Create(config))
			},
			"gorm:update": func(db *gorm.DB) error {
				return db.Callback().Update().Replace("gorm:update", callbacks.Update(config))
			},
			"gorm:delete": func(db *gorm.DB) error {
				return db.Callback().Delete().Replace("gorm:delete", callbacks.Delete(config))
			},
		} {
			before := w.Open(w)
			require.NoError(w, errors.Join(replace(before), before.Use(applock.New())))
			assert.NoError(w, applock.Check(before, &world.Line{}), "%s was replaced before the plugin wrapped it", name)

			after := w.Pool()
			require.NoError(w, replace(after))
			err := applock.Check(after, &world.Line{})
			assert.ErrorIs(w, err, applock.ErrUnsupported, name)
			assert.ErrorContains(w, err, name)
		}
	}, testdb.SQLite)
}
