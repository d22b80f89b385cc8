package model_test

import (
	"context"
	"database/sql"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestNamesOf(t *testing.T) {
	w, _ := world.Scripted(t, nil)
	for _, c := range []struct {
		record any
		want   []string
	}{
		{world.InvoiceNo(481), []string{"invoice:481"}},
		{&world.Invoice{}, nil},
		{[]world.Line{{InvoiceID: world.Ptr(2)}, {}, {InvoiceID: world.Ptr(10)}, {InvoiceID: world.Ptr(2)}}, []string{"invoice:10", "invoice:2"}},
		{world.Payment{TenantID: world.Tenant(7), InvoiceID: 1}, []string{"invoice:1", "tenant:7"}},
		{&world.Stock{Shop: 1, Code: "e\u0301:%"}, []string{applock.Name("stock", 1, "é:%")}},
		{&world.Counter{ID: 1}, nil},
	} {
		got, err := applock.NamesOf(w.DB, c.record)
		require.NoError(t, err)
		assert.Equal(t, c.want, got)
	}
}

// templated declares whatever template holds when its schema is first used.
type templated struct {
	ID      int
	Text    string
	Paid    bool
	Due     sql.NullTime
	Rate    *float64
	Ignored int `gorm:"-"`
}

var (
	template      string
	templateCalls int
)

func (templated) AppLocks() []applock.Template {
	templateCalls++
	return []applock.Template{{Name: template}}
}

type misdeclared struct{ ID int }

func (misdeclared) AppLocks() []string { return nil }

func TestBadTemplateNamesTheModelAndTheField(t *testing.T) {
	d := testdb.New(t, testdb.SQLite)
	for text, cause := range map[string]string{
		"a:{Missing}": "Missing", "a:{Ignored}": "Ignored", "a:{ID": "brace", "a:ID}": "brace", "a-{ID}": "brace", "a:{ID}{Text}": "brace",
		"a:{Paid}": "Paid", "a:{Due}": "Due", "a:{Rate}": "Rate", "": "empty",
	} {
		template, templateCalls = text, 0
		db := world.New(t, d).DB
		for _, err := range []error{applock.Check(db, &world.Invoice{}, &templated{}), db.Create(&templated{ID: 1}).Error} {
			assert.ErrorIs(t, err, applock.ErrInvalid, text)
			assert.ErrorContains(t, err, "templated")
			assert.ErrorContains(t, err, cause)
		}
		assert.Equal(t, 1, templateCalls, "templates are parsed once")
	}
	assert.ErrorIs(t, applock.Check(world.New(t, d).DB, &misdeclared{}), applock.ErrInvalid)
}

func TestCheckPassesOnAGoodSetUp(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.Hold(w.Rival, "a")
		assert.NoError(w, applock.Check(w.DB, append(world.Models, &world.Counter{})...))
	})
}

func TestWriteOfTooManyRowsIsRefused(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		many := make([]world.Stock, 1001)
		for i := range many {
			many[i] = world.Stock{Shop: 10 + i, Code: "x"}
		}
		require.NoError(w, w.Unlocked().CreateInBatches(many, 500).Error)
		err := w.DB.Model(&world.Stock{}).Where("code = ?", "x").Update("units", 1).Error
		assert.ErrorIs(w, err, applock.ErrTooManyLocks)
		assert.ErrorContains(w, err, "SkipModelLocks")

		atTheLimit := w.DB.Model(&world.Stock{}).Where("shop > ?", 10).Update("units", 1)
		require.NoError(w, atTheLimit.Error)
		assert.EqualValues(w, 1000, atTheLimit.RowsAffected)

		if w.Engine != testdb.SQLite {
			w.Hold(w.Rival, "stock:10:x")
		}
		assert.EqualValues(w, 1001, w.DB.WithContext(applock.SkipModelLocks(w.Context())).Where("code = ?", "x").Delete(&world.Stock{}).RowsAffected)
	})
}

func TestStoredValuesDecideAndNotTheStruct(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db := w.Pool(world.NoWait)
		release := w.Hold(w.Rival, "invoice:1")
		assert.ErrorIs(w, db.Model(&world.Line{ID: 1, InvoiceID: world.Ptr(3), Amount: 0}).Update("amount", 1).Error, applock.ErrTimeout, "the struct is stale")
		release()
		if w.Engine == testdb.MySQL {
			w.Hold(w.Rival, "stock:2:B")
			assert.ErrorIs(w, db.Model(&world.Stock{Shop: 2, Code: "b", Units: 0}).Update("units", 1).Error, applock.ErrTimeout, "the collation equates b and B")
		}
	})
}

func TestRowThatMovesDuringTheWaitIsFollowed(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		for _, inTransaction := range []bool{false, true} {
			w.Seed()
			hooks := 0
			db := w.DB.WithContext(world.WithHook(w.Context(), func(_ string, tx *gorm.DB) error {
				hooks++
				assert.Equal(w, applock.Exclusive, w.Held(tx, "invoice:3"))
				var moved world.Line
				assert.NoError(w, tx.Take(&moved, 1).Error)
				assert.Equal(w, 3, *moved.InvoiceID, "it reads what the holder committed")
				return nil
			}))
			write := func(db *gorm.DB) error { return db.Model(&world.Line{}).Where("id = ?", 1).Update("amount", 1).Error }
			var waiter <-chan error
			require.NoError(w, w.Rival.Transaction(func(tx *gorm.DB) error {
				require.NoError(w, applock.Acquire(tx, []string{"invoice:1"}))
				if waiter = nil; inTransaction {
					waiter = world.Start(func() error { return db.Transaction(write) })
				} else {
					waiter = world.Start(func() error { return write(db) })
				}
				w.AwaitServerWaiters(1)
				return tx.Model(&world.Line{ID: 1}).Update("invoice_id", 3).Error
			}))
			require.NoError(w, <-waiter)
			assert.Equal(w, 2, hooks)
		}
	}, world.Servers...)
}

func TestWriteTouchesOnlyTheCheckedRows(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db := w.DB.WithContext(world.WithHook(w.Context(), func(name string, _ *gorm.DB) error {
			if name == "before" {
				return w.Rival.Create(&world.Line{ID: 9, InvoiceID: world.Ptr(3), Amount: 10}).Error
			}
			return nil
		}))
		assert.EqualValues(w, 1, db.Model(&world.Line{}).Where("amount = 10").Update("amount", 11).RowsAffected)
		assert.NoError(w, w.Rival.Take(&world.Line{}, "id = 9 AND amount = 10").Error)
	}, testdb.Postgres)
}

func TestUpsertNeverMovesARowWithoutItsNames(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		var events world.Recorder
		db := w.Pool(applock.Observe(&events))
		if w.Engine != testdb.SQLite {
			rivalInserts := sync.OnceValue(func() error { return w.Rival.Create(&world.Line{ID: 9, InvoiceID: world.Ptr(2), Amount: 0}).Error })
			err := db.WithContext(world.WithHook(w.Context(), func(string, *gorm.DB) error { return rivalInserts() })).Save([]world.Line{{ID: 9, InvoiceID: world.Ptr(3), Amount: 0}}).Error
			if assert.NoError(w, err) {
				assert.ElementsMatch(w, []string{"invoice:2", "invoice:3"}, events.Granted())
			}
		}
		if events.Reset(); w.Engine != testdb.Postgres {
			require.NoError(w, db.Clauses(clause.OnConflict{DoUpdates: clause.AssignmentColumns([]string{"bill"})}).
				Create(&world.Payment{ID: 9, InvoiceID: 2, Reference: world.Ptr("first")}).Error, "it matches on another unique key")
			assert.ElementsMatch(w, []string{"invoice:1", "invoice:2", "tenant:7"}, events.Granted())
		}
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

func TestHooksMayChangeValuesAndConditions(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		for want, change := range map[string]func(*gorm.Statement){
			"invoice:3": func(stmt *gorm.Statement) { stmt.SetColumn("InvoiceID", 3) },
			"invoice:2": func(stmt *gorm.Statement) {
				stmt.AddClause(clause.Where{Exprs: []clause.Expression{clause.Or(gorm.Expr("id = 3"))}})
			},
		} {
			hooks := 0
			db := w.DB.WithContext(world.WithHook(w.Context(), func(name string, tx *gorm.DB) error {
				if hooks++; name == "before" {
					assert.True(w, tx.Statement.Changed("Amount"), "planning leaves the model alone")
					change(tx.Statement)
				} else {
					assert.Equal(w, applock.Exclusive, w.Held(tx, want))
				}
				return nil
			}))
			require.NoError(w, db.Model(&world.Line{}).Where("id = 1").Update("amount", 1).Error)
			assert.Equal(w, 2, hooks)
		}
	})
}

func TestEditsDoNotStarveTheClose(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		var edits atomic.Int64
		var closed atomic.Bool
		var editors sync.WaitGroup
		for worker := range 6 {
			editors.Go(func() {
				for !closed.Load() {
					id := int(edits.Add(1))
					assert.NoError(w, w.DB.Create(&world.Payment{ID: 10 + id, TenantID: world.Tenant(7), InvoiceID: uint(1 + worker)}).Error)
				}
			})
		}
		for _, closer := range []*gorm.DB{w.DB, w.Rival} {
			target := edits.Load() + 20
			w.Await("edits", func() bool { return edits.Load() > target })
			assert.NoError(w, applock.WithAppLock(closer, "tenant:7", world.Nothing))
		}
		closed.Store(true)
		editors.Wait()
	})
}

// Random concurrent writes of many forms. Each stamps its rows with its own number, and a
// hook then checks that the stamped rows' names, as they were and as they are, are held.
func TestRandomWritesHoldTheNamesOfTheirRows(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("ignores table hints")
		require.NoError(w, w.DB.Migrator().CreateTable(&world.Line{}))
		for id := 1; id <= 8; id++ {
			require.NoError(w, w.DB.Create(&world.Line{ID: id, InvoiceID: world.Ptr(id % 4), Amount: 0}).Error)
		}
		// parents follows the table. The locks are all that keeps it in step.
		var parents [9]atomic.Int64
		for id := range parents {
			parents[id].Store(int64(id % 4))
		}
		var checked atomic.Int64
		world.InParallel(4, func(worker int) {
			random := rand.New(rand.NewPCG(481, uint64(worker)))
			for round := range 40 {
				stamp, id, to := 1+worker*1000+round, 1+random.IntN(8), random.IntN(4)
				db := []*gorm.DB{w.DB, w.Rival}[worker%2].WithContext(world.WithHook(w.Context(), func(name string, tx *gorm.DB) error {
					var touched []world.Line
					if name == "after" {
						if w.Engine == testdb.SQLServer { // where a read may wait for the other writers' rows, and deadlock
							tx = tx.Table("lines WITH (READUNCOMMITTED)").Session(&gorm.Session{})
						}
						assert.NoError(w, tx.Where("id IN ? AND amount = ?", []int{1, 2, 3, 4, 5, 6, 7, 8}, stamp).Find(&touched).Error)
					}
					for _, l := range touched {
						for _, parent := range []int64{parents[l.ID].Swap(int64(*l.InvoiceID)), int64(*l.InvoiceID)} {
							assert.Equal(w, applock.Exclusive, w.Held(tx, applock.Name("invoice", parent)), "line %d", l.ID)
							checked.Add(1)
						}
					}
					return nil
				}))
				writes := []func() *gorm.DB{
					func() *gorm.DB { return db.Save(&world.Line{ID: id, InvoiceID: &to, Amount: stamp}) },
					func() *gorm.DB {
						return db.Model(&world.Line{ID: id, InvoiceID: &to, Amount: 0}).Update("amount", stamp)
					},
					func() *gorm.DB {
						return db.Model(&world.Line{ID: id}).Updates(values{"invoice_id": to, "amount": stamp})
					},
					func() *gorm.DB {
						return db.Model(&world.Line{}).Where("id = ?", id).Or("id = ?", 9-id).Updates(world.Line{InvoiceID: &to, Amount: stamp})
					},
					func() *gorm.DB {
						return db.Model(&world.Line{}).Where("invoice_id = ?", to).Not(values{"id": id}).Update("amount", stamp)
					},
					func() *gorm.DB {
						l := world.Line{ID: id}
						return outcome(0, applock.WithRecordLock(db, &l, func(tx *gorm.DB) error { return tx.Model(&l).Update("amount", stamp).Error }))
					},
					func() *gorm.DB { return db.Save([]world.Line{{ID: id, InvoiceID: &to, Amount: stamp}}) },
				}
				// Row locks of a wrong guess can still deadlock; that rolls back before any hook.
				if err := writes[random.IntN(len(writes))]().Error; err != nil {
					assert.Regexp(w, "(?i)deadlock", err.Error())
				}
			}
		})
		assert.Greater(w, checked.Load(), int64(200))
	})
}

func TestModelWithoutLocksPaysAlmostNothing(t *testing.T) {
	for _, e := range []testdb.Engine{testdb.SQLite, testdb.Postgres, testdb.MySQL} {
		t.Run(string(e), func(t *testing.T) {
			w := world.New(t, testdb.New(t, e))
			w.CreateCounter()
			allocations := func(db *gorm.DB) float64 {
				runs := make([]float64, 200) // the least is exact, though the race detector empties pools at random
				for i := range runs {
					runs[i] = testing.AllocsPerRun(1, func() { require.NoError(t, db.Model(&world.Counter{ID: 1}).Update("total", 1).Error) })
				}
				return slices.Min(runs)
			}
			without, with := allocations(w.Open(t)), allocations(w.DB)
			t.Logf("%v allocations without the plugin, %v with it", without, with)
			assert.LessOrEqual(t, with-without, 2.0)
		})
	}
}

type dated struct {
	ID    int       `gorm:"primaryKey;autoIncrement:false"`
	Day   time.Time `gorm:"primaryKey"`
	Owner string    `gorm:"size:20;default:house"`
	Total int
}

func (dated) AppLocks() []applock.Template {
	return []applock.Template{{Name: "owner:{Owner}"}, {Name: "ledger", Mode: applock.Shared}}
}

func TestDefaultsConstantsAndKeysThatNameNothing(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&dated{}))
		var events world.Recorder
		db := w.Pool(applock.Observe(&events))
		row := dated{ID: 1, Day: time.Date(2026, 1, 31, 0, 0, 0, 0, time.UTC)}
		require.NoError(w, db.Create(&row).Error)
		assert.Equal(w, []string{"ledger", "owner:house"}, events.Granted())
		assert.EqualValues(w, 1, db.Model(&dated{}).Where("total = 0").Update("owner", "ann").RowsAffected)
		assert.Equal(w, []string{"ledger", "owner:house", "owner:ann"}, events.Granted())
	})
}

func TestWriteWhoseContextEndsInAnAfterHookDoesNotCommit(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		ctx, cancel := context.WithCancel(w.Context())
		defer cancel()
		db := w.DB.WithContext(world.WithHook(ctx, func(name string, _ *gorm.DB) error {
			if name == "after" {
				cancel()
			}
			return nil
		}))
		assert.ErrorIs(w, db.Model(&world.Line{ID: 1}).Update("amount", 11).Error, applock.ErrCanceled)
		w.AwaitFree("invoice:1")
		assert.Equal(w, 10, amountOfLine(w, 1))
	})
}
