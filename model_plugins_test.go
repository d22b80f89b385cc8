package applock_test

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
)

// inBothOrders runs test with another plugin set up before applock, and then after it.
func (w *world) inBothOrders(config gorm.Config, install func(*gorm.DB) error, test func(w *world, events *recorder)) {
	for _, order := range []string{"before applock", "after applock"} {
		w.sub(order, func(w *world) {
			w.seed()
			events := &recorder{}
			w.db = w.Open(w, &config)
			plugin := applock.New(applock.Timeout(patience), applock.Observe(events))
			if order == "before applock" {
				require.NoError(w, errors.Join(install(w.db), w.db.Use(plugin)))
			} else {
				require.NoError(w, errors.Join(w.db.Use(plugin), install(w.db)))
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
	each(t, func(w *world) {
		w.createModels()
		w.inBothOrders(gorm.Config{}, installQueryCache, func(w *world, events *recorder) {
			require.NoError(w, applock.Check(w.db, &line{}))
			require.NoError(w, w.db.Take(&line{}, 1).Error)
			for _, db := range []*gorm.DB{w.db, w.rival, w.db} {
				l := line{ID: 1}
				require.NoError(w, applock.WithRecordLock(db, &l, func(tx *gorm.DB) error { return tx.Model(&l).Update("amount", l.Amount+1).Error }))
			}
			assert.Equal(w, 13, w.amountOfLine(1), "WithRecordLock")

			for _, db := range []*gorm.DB{w.db, w.rival, w.db} {
				var batch []line
				require.NoError(w, applock.LockInBatches(db.Where("id = 2"), &batch, 5, func(tx *gorm.DB) error {
					return tx.Model(&batch[0]).Update("amount", batch[0].Amount+1).Error
				}))
			}
			assert.Equal(w, 23, w.amountOfLine(2), "LockInBatches")

			w.wroteRows(1, w.db.Model(&line{}).Where("id = 3").Update("amount", 1))
			w.wroteRows(1, w.rival.Model(&line{ID: 3}).Update("invoice_id", 3))
			w.wroteRows(1, w.db.Model(&line{}).Where("id = 3").Update("amount", 2))
			assert.Contains(w, events.granted(), "invoice:3")

			var cached line
			require.NoError(w, w.db.Take(&cached, 1).Error)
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
	each(t, func(w *world) {
		w.createModels()
		w.inBothOrders(gorm.Config{}, install, func(w *world, events *recorder) {
			w.wroteRows(1, w.db.Model(&line{}).Update("amount", 31))
			assert.Contains(w, events.granted(), "invoice:2")
			events.reset()
			w.wroteRows(1, w.db.Where("id > 0").Delete(&line{}))
			assert.Contains(w, events.granted(), "invoice:1")
			assert.Equal(w, 3, w.countWhere(&line{}, "amount IN (10, 31, 40)"))
		})
	})
}

func TestCallbackAfterTheCommitSeesTheRow(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		for _, skip := range []bool{false, true} {
			var seen line
			install := func(db *gorm.DB) error {
				return db.Callback().Update().After("gorm:commit_or_rollback_transaction").Register("test:publish", func(db *gorm.DB) {
					seen = line{}
					_ = db.AddError(w.failOnStall(w.rival).Take(&seen, 1).Error)
				})
			}
			w.sub(fmt.Sprint("SkipDefaultTransaction ", skip), func(w *world) {
				w.inBothOrders(gorm.Config{SkipDefaultTransaction: skip}, install, func(w *world, _ *recorder) {
					w.wroteRows(1, w.db.Model(&line{ID: 1}).Update("amount", 11))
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
	each(t, func(w *world) {
		w.createModels()
		w.inBothOrders(gorm.Config{}, install, func(w *world, events *recorder) {
			if err := applock.Check(w.db, &line{}); err != nil {
				assert.ErrorIs(w, err, applock.ErrUnsupported)
				return
			}
			w.wroteRows(2, w.db.Model(&line{}).Where("amount < 30").Update("amount", 1))
			assert.Equal(w, []string{"invoice:1"}, events.granted())
			assert.False(w, w.busy("invoice:1"))
		})
	})
}

func TestCheckNamesAReplacedWriteCallback(t *testing.T) {
	config := &callbacks.Config{}
	each(t, func(w *world) {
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
			assert.NoError(w, applock.Check(before, &line{}), "%s was replaced before the plugin wrapped it", name)

			after := w.pool()
			require.NoError(w, replace(after))
			err := applock.Check(after, &line{})
			assert.ErrorIs(w, err, applock.ErrUnsupported, name)
			assert.ErrorContains(w, err, name)
		}
	}, testdb.SQLite)
}
