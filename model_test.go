package applock_test

import (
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
)

func TestNamesOf(t *testing.T) {
	w, _ := scripted(t, nil)
	for _, c := range []struct {
		record any
		want   []string
	}{
		{invoiceNo(481), []string{"invoice:481"}},
		{&invoice{}, nil},
		{[]line{{InvoiceID: ptr(2)}, {}, {InvoiceID: ptr(10)}, {InvoiceID: ptr(2)}}, []string{"invoice:10", "invoice:2"}},
		{payment{TenantID: tenant(7), InvoiceID: 1}, []string{"invoice:1", "tenant:7"}},
		{&stock{Shop: 1, Code: "e\u0301:%"}, []string{applock.Name("stock", 1, "é:%")}},
		{&counter{ID: 1}, nil},
	} {
		got, err := applock.NamesOf(w.db, c.record)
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
		db := newWorld(t, d).db
		for _, err := range []error{applock.Check(db, &invoice{}, &templated{}), db.Create(&templated{ID: 1}).Error} {
			assert.ErrorIs(t, err, applock.ErrInvalid, text)
			assert.ErrorContains(t, err, "templated")
			assert.ErrorContains(t, err, cause)
		}
		assert.Equal(t, 1, templateCalls, "templates are parsed once")
	}
	assert.ErrorIs(t, applock.Check(newWorld(t, d).db, &misdeclared{}), applock.ErrInvalid)
}

func TestCheckPassesOnAGoodSetUp(t *testing.T) {
	each(t, func(w *world) {
		w.hold(w.rival, "a")
		assert.NoError(w, applock.Check(w.db, append(models, &counter{})...))
	})
}

func TestWriteOfTooManyRowsIsRefused(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		many := make([]stock, 1001)
		for i := range many {
			many[i] = stock{Shop: 10 + i, Code: "x"}
		}
		require.NoError(w, w.unlocked().CreateInBatches(many, 500).Error)
		err := w.db.Model(&stock{}).Where("code = ?", "x").Update("units", 1).Error
		assert.ErrorIs(w, err, applock.ErrTooManyLocks)
		assert.ErrorContains(w, err, "SkipModelLocks")

		atTheLimit := w.db.Model(&stock{}).Where("shop > ?", 10).Update("units", 1)
		require.NoError(w, atTheLimit.Error)
		assert.EqualValues(w, 1000, atTheLimit.RowsAffected)

		if w.Engine != testdb.SQLite {
			w.hold(w.rival, "stock:10:x")
		}
		assert.EqualValues(w, 1001, w.db.WithContext(applock.SkipModelLocks(w.Context())).Where("code = ?", "x").Delete(&stock{}).RowsAffected)
	})
}

func TestStoredValuesDecideAndNotTheStruct(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		db := w.pool(noWait)
		release := w.hold(w.rival, "invoice:1")
		assert.ErrorIs(w, db.Model(&line{1, ptr(3), 0}).Update("amount", 1).Error, applock.ErrTimeout, "the struct is stale")
		release()
		if w.Engine == testdb.MySQL {
			w.hold(w.rival, "stock:2:B")
			assert.ErrorIs(w, db.Model(&stock{2, "b", 0}).Update("units", 1).Error, applock.ErrTimeout, "the collation equates b and B")
		}
	})
}

func TestRowThatMovesDuringTheWaitIsFollowed(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		for _, inTransaction := range []bool{false, true} {
			w.seed()
			hooks := 0
			db := w.db.WithContext(withHook(w.Context(), func(_ string, tx *gorm.DB) error {
				hooks++
				assert.Equal(w, applock.Exclusive, w.held(tx, "invoice:3"))
				var moved line
				assert.NoError(w, tx.Take(&moved, 1).Error)
				assert.Equal(w, 3, *moved.InvoiceID, "it reads what the holder committed")
				return nil
			}))
			write := func(db *gorm.DB) error { return db.Model(&line{}).Where("id = ?", 1).Update("amount", 1).Error }
			var waiter <-chan error
			require.NoError(w, w.rival.Transaction(func(tx *gorm.DB) error {
				require.NoError(w, applock.Acquire(tx, []string{"invoice:1"}))
				if waiter = nil; inTransaction {
					waiter = start(func() error { return db.Transaction(write) })
				} else {
					waiter = start(func() error { return write(db) })
				}
				w.awaitServerWaiters(1)
				return tx.Model(&line{ID: 1}).Update("invoice_id", 3).Error
			}))
			require.NoError(w, <-waiter)
			assert.Equal(w, 2, hooks)
		}
	}, servers...)
}

func TestWriteTouchesOnlyTheCheckedRows(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		db := w.db.WithContext(withHook(w.Context(), func(name string, _ *gorm.DB) error {
			if name == "before" {
				return w.rival.Create(&line{9, ptr(3), 10}).Error
			}
			return nil
		}))
		assert.EqualValues(w, 1, db.Model(&line{}).Where("amount = 10").Update("amount", 11).RowsAffected)
		assert.NoError(w, w.rival.Take(&line{}, "id = 9 AND amount = 10").Error)
	}, testdb.Postgres)
}

func TestUpsertNeverMovesARowWithoutItsNames(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		var events recorder
		db := w.pool(applock.Observe(&events))
		if w.Engine != testdb.SQLite {
			rivalInserts := sync.OnceValue(func() error { return w.rival.Create(&line{9, ptr(2), 0}).Error })
			err := db.WithContext(withHook(w.Context(), func(string, *gorm.DB) error { return rivalInserts() })).Save([]line{{9, ptr(3), 0}}).Error
			if w.Engine == testdb.Postgres {
				assert.ErrorIs(w, err, applock.ErrStaleSnapshot, "a rival inserts the key first")
			} else if assert.NoError(w, err) {
				assert.ElementsMatch(w, []string{"invoice:2", "invoice:3"}, events.granted())
			}
		}
		if events.reset(); w.Engine != testdb.Postgres {
			require.NoError(w, db.Clauses(clause.OnConflict{DoUpdates: clause.AssignmentColumns([]string{"bill"})}).
				Create(&payment{ID: 9, InvoiceID: 2, Reference: ptr("first")}).Error, "it matches on another unique key")
			assert.ElementsMatch(w, []string{"invoice:1", "invoice:2", "tenant:7"}, events.granted())
		}
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

func TestHooksMayChangeValuesAndConditions(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		for want, change := range map[string]func(*gorm.Statement){
			"invoice:3": func(stmt *gorm.Statement) { stmt.SetColumn("InvoiceID", 3) },
			"invoice:2": func(stmt *gorm.Statement) {
				stmt.AddClause(clause.Where{Exprs: []clause.Expression{clause.Or(gorm.Expr("id = 3"))}})
			},
		} {
			hooks := 0
			db := w.db.WithContext(withHook(w.Context(), func(name string, tx *gorm.DB) error {
				if hooks++; name == "before" {
					assert.True(w, tx.Statement.Changed("Amount"), "planning leaves the model alone")
					change(tx.Statement)
				} else {
					assert.Equal(w, applock.Exclusive, w.held(tx, want))
				}
				return nil
			}))
			require.NoError(w, db.Model(&line{}).Where("id = 1").Update("amount", 1).Error)
			assert.Equal(w, 2, hooks)
		}
	})
}

func TestEditsDoNotStarveTheClose(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		var edits atomic.Int64
		var closed atomic.Bool
		var editors sync.WaitGroup
		for worker := range 6 {
			editors.Go(func() {
				for !closed.Load() {
					id := int(edits.Add(1))
					assert.NoError(w, w.db.Create(&payment{ID: 10 + id, TenantID: tenant(7), InvoiceID: uint(1 + worker)}).Error)
				}
			})
		}
		for _, closer := range []*gorm.DB{w.db, w.rival} {
			target := edits.Load() + 20
			w.await("edits", func() bool { return edits.Load() > target })
			assert.NoError(w, applock.WithAppLock(closer, "tenant:7", nothing))
		}
		closed.Store(true)
		editors.Wait()
	})
}

// Random concurrent writes of many forms. Each stamps its rows with its own number, and a
// hook then checks that the stamped rows' names, as they were and as they are, are held.
func TestRandomWritesHoldTheNamesOfTheirRows(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("ignores table hints")
		require.NoError(w, w.db.Migrator().CreateTable(&line{}))
		for id := 1; id <= 8; id++ {
			require.NoError(w, w.db.Create(&line{id, ptr(id % 4), 0}).Error)
		}
		// parents follows the table. The locks are all that keeps it in step.
		var parents [9]atomic.Int64
		for id := range parents {
			parents[id].Store(int64(id % 4))
		}
		var checked atomic.Int64
		inParallel(4, func(worker int) {
			random := rand.New(rand.NewPCG(481, uint64(worker)))
			for round := range 40 {
				stamp, id, to := 1+worker*1000+round, 1+random.IntN(8), random.IntN(4)
				db := []*gorm.DB{w.db, w.rival}[worker%2].WithContext(withHook(w.Context(), func(name string, tx *gorm.DB) error {
					var touched []line
					if name == "after" {
						if w.Engine == testdb.SQLServer { // where a read may wait for the other writers' rows, and deadlock
							tx = tx.Table("lines WITH (READUNCOMMITTED)").Session(&gorm.Session{})
						}
						assert.NoError(w, tx.Where("id IN ? AND amount = ?", []int{1, 2, 3, 4, 5, 6, 7, 8}, stamp).Find(&touched).Error)
					}
					for _, l := range touched {
						for _, parent := range []int64{parents[l.ID].Swap(int64(*l.InvoiceID)), int64(*l.InvoiceID)} {
							assert.Equal(w, applock.Exclusive, w.held(tx, applock.Name("invoice", parent)), "line %d", l.ID)
							checked.Add(1)
						}
					}
					return nil
				}))
				writes := []func() *gorm.DB{
					func() *gorm.DB { return db.Save(&line{id, &to, stamp}) },
					func() *gorm.DB { return db.Model(&line{id, &to, 0}).Update("amount", stamp) },
					func() *gorm.DB { return db.Model(&line{ID: id}).Updates(values{"invoice_id": to, "amount": stamp}) },
					func() *gorm.DB {
						return db.Model(&line{}).Where("id = ?", id).Or("id = ?", 9-id).Updates(line{InvoiceID: &to, Amount: stamp})
					},
					func() *gorm.DB {
						return db.Model(&line{}).Where("invoice_id = ?", to).Not(values{"id": id}).Update("amount", stamp)
					},
					func() *gorm.DB {
						l := line{ID: id}
						return outcome(0, applock.WithRecordLock(db, &l, func(tx *gorm.DB) error { return tx.Model(&l).Update("amount", stamp).Error }))
					},
					func() *gorm.DB { return db.Save([]line{{id, &to, stamp}}) },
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
			w := newWorld(t, testdb.New(t, e))
			w.createCounter()
			allocations := func(db *gorm.DB) float64 {
				runs := make([]float64, 7)
				for i := range runs {
					runs[i] = testing.AllocsPerRun(50, func() { require.NoError(t, db.Model(&counter{ID: 1}).Update("total", 1).Error) })
				}
				return slices.Min(runs)
			}
			without, with := allocations(w.Open(t)), allocations(w.db)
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
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&dated{}))
		var events recorder
		db := w.pool(applock.Observe(&events))
		row := dated{ID: 1, Day: time.Date(2026, 1, 31, 0, 0, 0, 0, time.UTC)}
		require.NoError(w, db.Create(&row).Error)
		assert.Equal(w, []string{"ledger", "owner:house"}, events.granted())
		assert.EqualValues(w, 1, db.Model(&dated{}).Where("total = 0").Update("owner", "ann").RowsAffected)
		assert.Equal(w, []string{"ledger", "owner:house", "owner:ann"}, events.granted())
	})
}
