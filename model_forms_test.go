package applock_test

import (
	"context"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

type values = map[string]any

// form is one way to write, with the names that it must lock.
type form struct {
	name  string
	locks string
	write func(db *gorm.DB) *gorm.DB
}

func outcome(rows int, err error) *gorm.DB { return &gorm.DB{RowsAffected: int64(rows), Error: err} }

func ctxOf(db *gorm.DB) context.Context { return db.Statement.Context }

var byID = []clause.Column{{Name: "id"}}

var forms = []form{
	{"create one", "invoice:9", func(db *gorm.DB) *gorm.DB { return db.Create(invoiceNo(9)) }},
	{"create child", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Create(&line{ID: 9, InvoiceID: ptr(3)}) }},
	{"create with NULL", "", func(db *gorm.DB) *gorm.DB { return db.Create(&line{ID: 9}) }},
	{"create omitting the field", "", func(db *gorm.DB) *gorm.DB { return db.Omit("InvoiceID").Create(&line{ID: 9, InvoiceID: ptr(3)}) }},
	{"create slice", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB { return db.Create([]*line{{8, ptr(3), 0}, {9, ptr(1), 0}}) }},
	{"create map", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Model(&line{}).Create(values{"ID": 9, "invoice_id": 3.0}) }},
	{"create maps", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Model(&line{}).Session(&gorm.Session{SkipHooks: true}).Create([]values{{"id": 8, "InvoiceID": 2}, {"id": 9, "InvoiceID": 3}})
	}},
	{"create in batches", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB { return db.CreateInBatches([]line{{8, ptr(3), 0}, {9, ptr(1), 0}}, 1) }},
	{"create with a key from a hook", "account:" + hookedAccount.String(), func(db *gorm.DB) *gorm.DB { return db.Create(&account{}) }},
	{"create with a belongs-to", "invoice:2 tenant:7", func(db *gorm.DB) *gorm.DB {
		return db.Create(&payment{ID: 9, TenantID: tenant(7), Invoice: invoiceNo(2)})
	}},
	{"create with a zero that stays", "invoice:0", func(db *gorm.DB) *gorm.DB { return db.Create(&payment{ID: 9}) }},

	{"save", "invoice:1", func(db *gorm.DB) *gorm.DB { return db.Save(&line{1, ptr(1), 11}) }},
	{"save moves", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Save(&line{1, ptr(2), 11}) }},
	{"save to NULL", "invoice:1", func(db *gorm.DB) *gorm.DB { return db.Save(&line{ID: 1}) }},
	{"upsert: save a missing row", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Save(&line{9, ptr(3), 11}) }},
	{"upsert: save slice", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB { return db.Save([]line{{3, ptr(3), 0}, {9, ptr(3), 0}}) }},
	{"upsert: composite", "stock:1:A%3A1 stock:1:C", func(db *gorm.DB) *gorm.DB { return db.Save([]stock{{1, "A:1", 6}, {1, "C", 6}}) }},
	{"upsert: some columns", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Clauses(clause.OnConflict{Columns: byID, DoUpdates: clause.AssignmentColumns([]string{"amount"})}).Create(&line{3, ptr(3), 1})
	}},
	{"upsert: a fixed value", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Clauses(clause.OnConflict{Columns: byID, DoUpdates: clause.Assignments(values{"invoice_id": 1})}).Create(&line{3, ptr(2), 1})
	}},
	{"upsert: do nothing", "invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Clauses(clause.OnConflict{DoNothing: true}).Create([]line{{1, ptr(3), 1}, {9, ptr(3), 1}})
	}},

	{"update by record", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Model(invoiceNo(2)).Update("status", "paid") }},
	{"update by records", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Model([]*invoice{invoiceNo(3), invoiceNo(1)}).Update("status", "paid")
	}},
	{"update by text", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Model(&invoice{}).Where("id = ?", 3).Update("status", "paid") }},
	{"update by record and text", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(invoiceNo(2)).Where("status <> ?", "x").Update("status", "paid")
	}},
	{"update by struct", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Model(&line{}).Where(&line{Amount: 30}).Update("amount", 1) }},
	{"update by map", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&invoice{}).Where(values{"id": []int{1, 2}}).Update("status", "paid")
	}},
	{"update with Or", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&line{ID: 3}).Where("amount = 10").Or("amount = 30").Update("amount", 1)
	}},
	{"update with Or and soft delete", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(invoiceNo(2)).Where("id = 1").Or("id = 2").Update("status", "paid")
	}},
	{"update with an unbracketed OR", "invoice:1 invoice:4", func(db *gorm.DB) *gorm.DB {
		return db.Unscoped().Model(invoiceNo(1)).Where("id = 4\nOR\nid > 0").Update("status", "paid")
	}},
	{"update with SQL for a value", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Unscoped().Model(invoiceNo(1)).Where(values{"id": gorm.Expr("2 OR id = 1")}).Update("status", "paid")
	}},
	{"update with Not", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB { return db.Model(&invoice{}).Not(values{"id": 1}).Update("status", "paid") }},
	{"update with a subquery", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&invoice{}).Where("id IN (?)", db.Model(&line{}).Select("invoice_id").Where("amount = ?", 30)).Update("status", "paid")
	}},
	{"update everything", "invoice:1 invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Session(&gorm.Session{AllowGlobalUpdate: true}).Model(&invoice{}).Update("status", "paid")
	}},
	{"update a partial record", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Model(&line{ID: 3}).Update("amount", gorm.Expr("amount + 1")) }},
	{"update from NULL", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Model(&line{ID: 4}).Update("InvoiceID", uint8(3)) }},
	{"updates struct", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB { return db.Model(&line{ID: 3}).Updates(line{InvoiceID: ptr(3)}) }},
	{"updates itself", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Updates(&line{ID: 3, Amount: 1}) }},
	{"updates another type", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB { return db.Model(&line{ID: 3}).Updates(struct{ InvoiceID int }{3}) }},
	{"updates with Select", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&line{ID: 3}).Select("amount").Updates(line{InvoiceID: ptr(3)})
	}},
	{"updates with Omit", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&line{ID: 3}).Omit("invoice_id").Updates(values{"invoice_id": 3, "amount": 1})
	}},
	{"updates a renamed column", "invoice:1 invoice:2 tenant:7 tenant:8", func(db *gorm.DB) *gorm.DB {
		return db.Model(&payment{ID: 1}).Updates(values{"bill": 2, "TenantID": 8})
	}},
	{"update column", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Model(&line{}).Where("amount < 25").UpdateColumn("invoice_id", 3)
	}},
	{"update by UUID", "account:" + firstAccount.String(), func(db *gorm.DB) *gorm.DB { return db.Model(&account{ID: firstAccount}).Update("balance", 1) }},
	{"update by half a key", "stock:2:B", func(db *gorm.DB) *gorm.DB { return db.Model(&stock{Shop: 2}).Update("units", 1) }},
	{"update the key", "stock:2:B stock:2:C", func(db *gorm.DB) *gorm.DB { return db.Model(&stock{2, "B", 0}).Update("code", "C") }},

	{"soft delete", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Delete(invoiceNo(2)) }},
	{"delete ids", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB { return db.Delete(&invoice{}, []int{3, 1}) }},
	{"delete by model", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Model(invoiceNo(2)).Delete(&invoice{}) }},
	{"delete by condition", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Where("id > ?", 2).Delete(&invoice{}) }},
	{"delete unscoped", "invoice:3 invoice:4", func(db *gorm.DB) *gorm.DB { return db.Unscoped().Delete(&invoice{}, "id > ?", 2) }},
	{"delete with Or", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Where("id = 1").Or("id = 2").Delete(invoiceNo(2)) }},
	{"delete children", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Delete([]line{{ID: 2}, {ID: 3}, {ID: 4}}) }},
	{"delete with its children", "invoice:1", func(db *gorm.DB) *gorm.DB { return db.Select("Lines").Delete(invoiceNo(1)) }},

	{"upsert: save associations", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Omit("CreatedAt").Save(&invoice{Model: gorm.Model{ID: 3}, Lines: []line{{ID: 3}, {ID: 9}}})
	}},
	{"upsert: append", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return outcome(0, db.Model(invoiceNo(3)).Association("Lines").Append(&line{ID: 3}))
	}},
	{"upsert: replace", "invoice:1", func(db *gorm.DB) *gorm.DB {
		return outcome(0, db.Model(invoiceNo(1)).Association("Lines").Replace(&line{ID: 9}))
	}},
	{"association delete", "invoice:1", func(db *gorm.DB) *gorm.DB {
		return outcome(0, db.Model(invoiceNo(1)).Association("Lines").Delete(&line{ID: 2}))
	}},

	{"generic create", "invoice:3", func(db *gorm.DB) *gorm.DB { return outcome(0, gorm.G[line](db).Create(ctxOf(db), &line{9, ptr(3), 0})) }},
	{"generic update", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return outcome(gorm.G[invoice](db).Where("id = ?", 2).Update(ctxOf(db), "status", "paid"))
	}},
	{"generic updates", "stock:2:B", func(db *gorm.DB) *gorm.DB {
		return outcome(gorm.G[stock](db).Where("code = ?", "B").Updates(ctxOf(db), stock{Units: 1}))
	}},
	{"generic set", "stock:2:B stock:3:B", func(db *gorm.DB) *gorm.DB {
		set := genericSet(gorm.G[stock](db).Where("shop = ?", 2))
		chain := set.Call([]reflect.Value{reflect.ValueOf(clause.Assignment{Column: clause.Column{Name: "shop"}, Value: 3})})[0]
		return outcome(chain.Interface().(interface {
			Update(context.Context) (int, error)
		}).Update(ctxOf(db)))
	}},
	{"generic delete", "invoice:1", func(db *gorm.DB) *gorm.DB { return outcome(gorm.G[line](db).Where("amount < ?", 25).Delete(ctxOf(db))) }},
}

// genericSet finds Set by reflection, as the oldest supported GORM lacks it.
func genericSet(chain gorm.ChainInterface[stock]) reflect.Value {
	return reflect.ValueOf(chain).MethodByName("Set")
}

// needsForm skips a form that this server or this version of GORM lacks.
func (w *world) needsForm(f form) {
	if strings.HasPrefix(f.name, "upsert") || strings.Contains(f.name, "belongs-to") {
		w.skipOnBabelfish("has no MERGE")
	}
	if f.name == "generic set" && !genericSet(gorm.G[stock](w.db).Limit(1)).IsValid() {
		w.Skip("this GORM has no generic Set")
	}
}

func TestEveryFormLocksItsNames(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		var events recorder
		db, bare := w.pool(noWait, applock.Observe(&events)), w.Open(w)
		for _, f := range forms {
			w.sub(f.name, func(w *world) {
				w.needsForm(f)
				w.seed()
				seeded, want := w.contents(), strings.Fields(f.locks)
				for _, name := range want {
					release := w.hold(w.rival, name)
					assert.ErrorIs(w, f.write(db).Error, applock.ErrTimeout, name)
					release()
					require.Equal(w, seeded, w.contents())
				}

				plain := f.write(bare)
				require.NoError(w, plain.Error)
				written := w.contents()
				require.NotEqual(w, seeded, written)
				w.seed()

				if w.Engine != testdb.SQLite {
					w.hold(w.rival, "invoice:99")
				}
				events.reset()
				locked := f.write(db)
				require.NoError(w, locked.Error)
				assert.Equal(w, plain.RowsAffected, locked.RowsAffected)
				assert.Equal(w, written, w.contents())
				assert.ElementsMatch(w, want, events.granted())
				w.seed()

				require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
					require.NoError(w, f.write(tx.Session(&gorm.Session{DisableNestedTransaction: true})).Error)
					for _, name := range want {
						assert.NotEqual(w, applock.NoLock, w.held(tx, name), name)
					}
					assert.Equal(w, applock.NoLock, w.held(tx, "invoice:98"))
					return nil
				}))
				assert.Equal(w, written, w.contents())
			})
		}
	})
}

func (r *recorder) reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = nil
}

// granted lists the distinct names that were granted.
func (r *recorder) granted() (all []string) {
	for _, e := range r.of(applock.EventResult) {
		for _, claim := range e.Locks {
			if e.Err == nil && !slices.Contains(all, claim.Resource) {
				all = append(all, claim.Resource)
			}
		}
	}
	return all
}

func TestFormsThatCannotBeLockedSayWhatToWrite(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		seeded := w.contents()
		for name, result := range map[string]*gorm.DB{
			"expression": w.db.Model(&line{ID: 1}).Update("invoice_id", gorm.Expr("invoice_id + 1")),
			"subquery":   w.db.Model(&line{ID: 1}).Update("invoice_id", w.db.Table("invoices").Select("max(id)")),
			"fraction":   w.db.Model(&line{ID: 1}).Update("invoice_id", 1.5),
			"replace":    w.db.Clauses(clause.Insert{Modifier: "OR REPLACE"}).Create(&line{1, ptr(2), 0}),
		} {
			assert.ErrorIs(w, result.Error, applock.ErrUnsupported, name)
			assert.ErrorContains(w, result.Error, "SkipModelLocks", name)
		}
		assert.ErrorIs(w, w.db.Model(&line{}).Update("amount", 1).Error, gorm.ErrMissingWhereClause)
		assert.ErrorIs(w, w.db.Delete(&invoice{}).Error, gorm.ErrMissingWhereClause)
		assert.ErrorIs(w, w.db.Create([]line{}).Error, gorm.ErrEmptySlice)
		assert.Equal(w, seeded, w.contents())
	})
}
