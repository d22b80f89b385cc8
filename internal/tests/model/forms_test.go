package model_test

import (
	"context"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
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
	{"create one", "invoice:9", func(db *gorm.DB) *gorm.DB { return db.Create(world.InvoiceNo(9)) }},
	{"create child", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Create(&world.Line{ID: 9, InvoiceID: world.Ptr(3)}) }},
	{"create with NULL", "", func(db *gorm.DB) *gorm.DB { return db.Create(&world.Line{ID: 9}) }},
	{"create omitting the field", "", func(db *gorm.DB) *gorm.DB {
		return db.Omit("InvoiceID").Create(&world.Line{ID: 9, InvoiceID: world.Ptr(3)})
	}},
	{"create slice", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Create([]*world.Line{{ID: 8, InvoiceID: world.Ptr(3), Amount: 0}, {ID: 9, InvoiceID: world.Ptr(1), Amount: 0}})
	}},
	{"create map", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Model(&world.Line{}).Create(values{"ID": 9, "invoice_id": 3.0}) }},
	{"create maps", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{}).Session(&gorm.Session{SkipHooks: true}).Create([]values{{"id": 8, "InvoiceID": 2}, {"id": 9, "InvoiceID": 3}})
	}},
	{"create in batches", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.CreateInBatches([]world.Line{{ID: 8, InvoiceID: world.Ptr(3), Amount: 0}, {ID: 9, InvoiceID: world.Ptr(1), Amount: 0}}, 1)
	}},
	{"create with a key from a hook", "account:" + world.HookedAccount.String(), func(db *gorm.DB) *gorm.DB { return db.Create(&world.Account{}) }},
	{"create with a belongs-to", "invoice:2 tenant:7", func(db *gorm.DB) *gorm.DB {
		return db.Create(&world.Payment{ID: 9, TenantID: world.Tenant(7), Invoice: world.InvoiceNo(2)})
	}},
	{"create with a zero that stays", "invoice:0", func(db *gorm.DB) *gorm.DB { return db.Create(&world.Payment{ID: 9}) }},

	{"save", "invoice:1", func(db *gorm.DB) *gorm.DB { return db.Save(&world.Line{ID: 1, InvoiceID: world.Ptr(1), Amount: 11}) }},
	{"save moves", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Save(&world.Line{ID: 1, InvoiceID: world.Ptr(2), Amount: 11}) }},
	{"save to NULL", "invoice:1", func(db *gorm.DB) *gorm.DB { return db.Save(&world.Line{ID: 1}) }},
	{"upsert: save a missing row", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Save(&world.Line{ID: 9, InvoiceID: world.Ptr(3), Amount: 11}) }},
	{"upsert: save slice", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Save([]world.Line{{ID: 3, InvoiceID: world.Ptr(3), Amount: 0}, {ID: 9, InvoiceID: world.Ptr(3), Amount: 0}})
	}},
	{"upsert: composite", "stock:1:A%3A1 stock:1:C", func(db *gorm.DB) *gorm.DB {
		return db.Save([]world.Stock{{Shop: 1, Code: "A:1", Units: 6}, {Shop: 1, Code: "C", Units: 6}})
	}},
	{"upsert: some columns", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Clauses(clause.OnConflict{Columns: byID, DoUpdates: clause.AssignmentColumns([]string{"amount"})}).Create(&world.Line{ID: 3, InvoiceID: world.Ptr(3), Amount: 1})
	}},
	{"upsert: a fixed value", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Clauses(clause.OnConflict{Columns: byID, DoUpdates: clause.Assignments(values{"invoice_id": 1})}).Create(&world.Line{ID: 3, InvoiceID: world.Ptr(2), Amount: 1})
	}},
	{"upsert: do nothing", "invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Clauses(clause.OnConflict{DoNothing: true}).Create([]world.Line{{ID: 1, InvoiceID: world.Ptr(3), Amount: 1}, {ID: 9, InvoiceID: world.Ptr(3), Amount: 1}})
	}},

	{"update by record", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Model(world.InvoiceNo(2)).Update("status", "paid") }},
	{"update by records", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Model([]*world.Invoice{world.InvoiceNo(3), world.InvoiceNo(1)}).Update("status", "paid")
	}},
	{"update by text", "invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Invoice{}).Where("id = ?", 3).Update("status", "paid")
	}},
	{"update by record and text", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(world.InvoiceNo(2)).Where("status <> ?", "x").Update("status", "paid")
	}},
	{"update by struct", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{}).Where(&world.Line{Amount: 30}).Update("amount", 1)
	}},
	{"update by map", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Invoice{}).Where(values{"id": []int{1, 2}}).Update("status", "paid")
	}},
	{"update with Or", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{ID: 3}).Where("amount = 10").Or("amount = 30").Update("amount", 1)
	}},
	{"update with Or and soft delete", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(world.InvoiceNo(2)).Where("id = 1").Or("id = 2").Update("status", "paid")
	}},
	{"update with an unbracketed OR", "invoice:1 invoice:4", func(db *gorm.DB) *gorm.DB {
		return db.Unscoped().Model(world.InvoiceNo(1)).Where("id = 4\nOR\nid > 0").Update("status", "paid")
	}},
	{"update with SQL for a value", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Unscoped().Model(world.InvoiceNo(1)).Where(values{"id": gorm.Expr("2 OR id = 1")}).Update("status", "paid")
	}},
	{"update with Not", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Invoice{}).Not(values{"id": 1}).Update("status", "paid")
	}},
	{"update with a subquery", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Invoice{}).Where("id IN (?)", db.Model(&world.Line{}).Select("invoice_id").Where("amount = ?", 30)).Update("status", "paid")
	}},
	{"update everything", "invoice:1 invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Session(&gorm.Session{AllowGlobalUpdate: true}).Model(&world.Invoice{}).Update("status", "paid")
	}},
	{"update a partial record", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{ID: 3}).Update("amount", gorm.Expr("amount + 1"))
	}},
	{"update from NULL", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Model(&world.Line{ID: 4}).Update("InvoiceID", uint8(3)) }},
	{"updates struct", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{ID: 3}).Updates(world.Line{InvoiceID: world.Ptr(3)})
	}},
	{"updates itself", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Updates(&world.Line{ID: 3, Amount: 1}) }},
	{"updates another type", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB { return db.Model(&world.Line{ID: 3}).Updates(struct{ InvoiceID int }{3}) }},
	{"updates with Select", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{ID: 3}).Select("amount").Updates(world.Line{InvoiceID: world.Ptr(3)})
	}},
	{"updates with Omit", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{ID: 3}).Omit("invoice_id").Updates(values{"invoice_id": 3, "amount": 1})
	}},
	{"updates a renamed column", "invoice:1 invoice:2 tenant:7 tenant:8", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Payment{ID: 1}).Updates(values{"bill": 2, "TenantID": 8})
	}},
	{"update column", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{}).Where("amount < 25").UpdateColumn("invoice_id", 3)
	}},
	{"update by UUID", "account:" + world.FirstAccount.String(), func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Account{ID: world.FirstAccount}).Update("balance", 1)
	}},
	{"update by half a key", "stock:2:B", func(db *gorm.DB) *gorm.DB { return db.Model(&world.Stock{Shop: 2}).Update("units", 1) }},
	{"update the key", "stock:2:B stock:2:C", func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Stock{Shop: 2, Code: "B", Units: 0}).Update("code", "C")
	}},

	{"soft delete", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Delete(world.InvoiceNo(2)) }},
	{"delete ids", "invoice:1 invoice:3", func(db *gorm.DB) *gorm.DB { return db.Delete(&world.Invoice{}, []int{3, 1}) }},
	{"delete by model", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Model(world.InvoiceNo(2)).Delete(&world.Invoice{}) }},
	{"delete by condition", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Where("id > ?", 2).Delete(&world.Invoice{}) }},
	{"delete unscoped", "invoice:3 invoice:4", func(db *gorm.DB) *gorm.DB { return db.Unscoped().Delete(&world.Invoice{}, "id > ?", 2) }},
	{"delete with Or", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Where("id = 1").Or("id = 2").Delete(world.InvoiceNo(2)) }},
	{"delete children", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Delete([]world.Line{{ID: 2}, {ID: 3}, {ID: 4}}) }},
	{"delete with its children", "invoice:1", func(db *gorm.DB) *gorm.DB { return db.Select("Lines").Delete(world.InvoiceNo(1)) }},

	{"upsert: save associations", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return db.Omit("CreatedAt").Save(&world.Invoice{Model: gorm.Model{ID: 3}, Lines: []world.Line{{ID: 3}, {ID: 9}}})
	}},
	{"upsert: append", "invoice:2 invoice:3", func(db *gorm.DB) *gorm.DB {
		return outcome(0, db.Model(world.InvoiceNo(3)).Association("Lines").Append(&world.Line{ID: 3}))
	}},
	{"upsert: replace", "invoice:1", func(db *gorm.DB) *gorm.DB {
		return outcome(0, db.Model(world.InvoiceNo(1)).Association("Lines").Replace(&world.Line{ID: 9}))
	}},
	{"association delete", "invoice:1", func(db *gorm.DB) *gorm.DB {
		return outcome(0, db.Model(world.InvoiceNo(1)).Association("Lines").Delete(&world.Line{ID: 2}))
	}},

	{"generic create", "invoice:3", func(db *gorm.DB) *gorm.DB {
		return outcome(0, gorm.G[world.Line](db).Create(ctxOf(db), &world.Line{ID: 9, InvoiceID: world.Ptr(3), Amount: 0}))
	}},
	{"generic update", "invoice:2", func(db *gorm.DB) *gorm.DB {
		return outcome(gorm.G[world.Invoice](db).Where("id = ?", 2).Update(ctxOf(db), "status", "paid"))
	}},
	{"generic updates", "stock:2:B", func(db *gorm.DB) *gorm.DB {
		return outcome(gorm.G[world.Stock](db).Where("code = ?", "B").Updates(ctxOf(db), world.Stock{Units: 1}))
	}},
	{"generic set", "stock:2:B stock:3:B", func(db *gorm.DB) *gorm.DB {
		set := genericSet(gorm.G[world.Stock](db).Where("shop = ?", 2))
		chain := set.Call([]reflect.Value{reflect.ValueOf(clause.Assignment{Column: clause.Column{Name: "shop"}, Value: 3})})[0]
		return outcome(chain.Interface().(interface {
			Update(context.Context) (int, error)
		}).Update(ctxOf(db)))
	}},
	{"generic delete", "invoice:1", func(db *gorm.DB) *gorm.DB {
		return outcome(gorm.G[world.Line](db).Where("amount < ?", 25).Delete(ctxOf(db)))
	}},
}

// genericSet finds Set by reflection, as the oldest supported GORM lacks it.
func genericSet(chain gorm.ChainInterface[world.Stock]) reflect.Value {
	return reflect.ValueOf(chain).MethodByName("Set")
}

// needsForm skips a form that this server or this version of GORM lacks.
func needsForm(w *world.World, f form) {
	if strings.HasPrefix(f.name, "upsert") || strings.Contains(f.name, "belongs-to") {
		w.SkipOnBabelfish("has no MERGE")
	}
	if f.name == "generic set" && !genericSet(gorm.G[world.Stock](w.DB).Limit(1)).IsValid() {
		w.Skip("this GORM has no generic Set")
	}
}

func TestEveryFormLocksItsNames(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		var events world.Recorder
		db, bare := w.Pool(world.NoWait, applock.Observe(&events)), w.Open(w)
		for _, f := range forms {
			w.Sub(f.name, func(w *world.World) {
				needsForm(w, f)
				w.Seed()
				seeded, want := w.Contents(), strings.Fields(f.locks)
				for _, name := range want {
					release := w.Hold(w.Rival, name)
					assert.ErrorIs(w, f.write(db).Error, applock.ErrTimeout, name)
					release()
					require.Equal(w, seeded, w.Contents())
				}

				plain := f.write(bare)
				require.NoError(w, plain.Error)
				written := w.Contents()
				require.NotEqual(w, seeded, written)
				w.Seed()

				if w.Engine != testdb.SQLite {
					w.Hold(w.Rival, "invoice:99")
				}
				events.Reset()
				locked := f.write(db)
				require.NoError(w, locked.Error)
				assert.Equal(w, plain.RowsAffected, locked.RowsAffected)
				assert.Equal(w, written, w.Contents())
				assert.ElementsMatch(w, want, events.Granted())
				w.Seed()

				require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
					require.NoError(w, f.write(tx.Session(&gorm.Session{DisableNestedTransaction: true})).Error)
					for _, name := range want {
						assert.NotEqual(w, applock.NoLock, w.Held(tx, name), name)
					}
					assert.Equal(w, applock.NoLock, w.Held(tx, "invoice:98"))
					return nil
				}))
				assert.Equal(w, written, w.Contents())
			})
		}
	})
}

func TestFormsThatCannotBeLockedSayWhatToWrite(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		seeded := w.Contents()
		for name, result := range map[string]*gorm.DB{
			"expression": w.DB.Model(&world.Line{ID: 1}).Update("invoice_id", gorm.Expr("invoice_id + 1")),
			"subquery":   w.DB.Model(&world.Line{ID: 1}).Update("invoice_id", w.DB.Table("invoices").Select("max(id)")),
			"fraction":   w.DB.Model(&world.Line{ID: 1}).Update("invoice_id", 1.5),
			"replace":    w.DB.Clauses(clause.Insert{Modifier: "OR REPLACE"}).Create(&world.Line{ID: 1, InvoiceID: world.Ptr(2), Amount: 0}),
		} {
			assert.ErrorIs(w, result.Error, applock.ErrUnsupported, name)
			assert.ErrorContains(w, result.Error, "SkipModelLocks", name)
		}
		assert.ErrorIs(w, w.DB.Model(&world.Line{}).Update("amount", 1).Error, gorm.ErrMissingWhereClause)
		assert.ErrorIs(w, w.DB.Delete(&world.Invoice{}).Error, gorm.ErrMissingWhereClause)
		assert.ErrorIs(w, w.DB.Create([]world.Line{}).Error, gorm.ErrEmptySlice)
		assert.Equal(w, seeded, w.Contents())
	})
}
