package differential

import (
	"reflect"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

var updateForms = []form{
	{name: "Update by key", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.keyed(g.key())).Update(g.assignment())
	}},
	{name: "Update of a stale record", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.record(g.key())).Update(g.assignment())
	}},
	{name: "Update by key and condition", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.where(db.Model(g.keyed(g.key()))).Update(g.assignment())
	}},
	{name: "Update of a slice", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.records(g.key(), g.key())).Update(g.assignment())
	}},
	{name: "Update by condition", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.matching(db).Update(g.assignment())
	}},
	{name: "UpdateColumn", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.matching(db).UpdateColumn(g.assignment())
	}},
	{name: "UpdateColumns", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.matching(db).UpdateColumns(g.assignments())
	}},
	{name: "Updates with a map", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.matching(db).Updates(g.assignments())
	}},
	{name: "Updates with a struct", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.matching(db).Omit("Code").Updates(g.record(key{}))
	}},
	{name: "Updates with its own key", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Updates(g.record(g.key()))
	}},
	{name: "Updates with Select", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Select(pick(g.Rand, "*", "FolderID", "n")).Updates(g.record(g.key()))
	}},
	{name: "Update of a unique column", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.matching(db).Update("code", pick(g.Rand, g.newCode(), g.storedCode()))
	}},
	{name: "Update of the key", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.zero()).Where("code = ?", g.storedCode()).Update("id", pick(g.Rand, g.schema.key.values...))
	}},
	{name: "Update of a name by SQL", run: func(g *generator, db *gorm.DB) *gorm.DB {
		g.mayRefuse = true
		return g.matching(db).Update("folder_id", gorm.Expr("folder_id + 1"))
	}},
	{name: "Update from a subquery", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.matching(db).Update("n", db.Model(&folder{}).Select("MAX(size)"))
	}},
	{name: "Update with no condition", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.zero()).Update(g.assignment())
	}},
	{name: "Update of all rows", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Session(&gorm.Session{AllowGlobalUpdate: true}).Model(g.zero()).Update(g.assignment())
	}},
	{name: "Update that ends in a comment", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.zero()).Where("n < 3 -- open ones").Update(g.assignment())
	}},
	{name: "Update with Table", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.matching(db).Table("items").Update(g.assignment())
	}},
	{name: "Update with an alias", only: on(testdb.Postgres, testdb.MySQL), run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.zero()).Table("items AS i").Where("i.n < ?", 3).Update(g.assignment())
	}},
	{name: "Update with RETURNING", only: withReturning, run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.where(db.Model(g.returnedRows())).Clauses(clause.Returning{}).Update(g.assignment())
	}},
	{name: "Update by key with RETURNING", only: withReturning, run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.keyed(g.key())).Clauses(clause.Returning{Columns: columns("n", "folder_id")}).Update(g.assignment())
	}},
	{name: "Update with LIMIT", run: func(g *generator, db *gorm.DB) *gorm.DB {
		// Only MySQL sends it.
		return g.matching(db).Order("code DESC").Limit(2).Update(g.assignment())
	}},
	{name: "Update that claims a row", only: on(testdb.Postgres), run: func(g *generator, db *gorm.DB) *gorm.DB {
		next := db.Table("items").Select("code").Where("n < 3").Order("code").Limit(1).Clauses(clause.Locking{Strength: "UPDATE", Options: "SKIP LOCKED"})
		return db.Model(g.zero()).Where("code = (?)", next).Update(g.assignment())
	}},
	{name: "Update with FROM", only: withReturning, run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.zero()).Clauses(clause.From{Tables: []clause.Table{{Name: "folders"}}}).
			Where("folders.number = items.folder_id AND folders.size < ?", 25).Update("n", gorm.Expr("folders.size"))
	}},
	{name: "Update with a join", only: on(testdb.MySQL), run: func(g *generator, db *gorm.DB) *gorm.DB {
		join := clause.Update{Table: clause.Table{Name: "items JOIN folders ON folders.number = items.folder_id", Raw: true}}
		return db.Model(g.zero()).Clauses(join).Where("folders.size < ?", 25).Update("n", gorm.Expr("folders.size"))
	}},
	{name: "Update with Joins", run: func(g *generator, db *gorm.DB) *gorm.DB {
		// GORM leaves the join out.
		return g.matching(db).Joins("JOIN folders ON folders.number = items.folder_id AND folders.size = 10").Update(g.assignment())
	}},
	{name: "Update after a locking read", only: withUniqueKeys, run: func(g *generator, db *gorm.DB) *gorm.DB {
		record := g.keyed(g.key())
		if read := db.Clauses(clause.Locking{Strength: "UPDATE"}).Take(record); read.Error != nil {
			return read
		}
		return db.Model(record).Update(g.assignment())
	}},
	recordLockForm,
}

var recordLockForm = form{name: "WithRecordLock twice", run: func(g *generator, db *gorm.DB) *gorm.DB {
	k := g.key()
	if err := g.increment(db, g.keyed(k)); err != nil {
		return resultOf(0, err)
	}
	if other := db.Model(g.keyed(k)).UpdateColumn("n", 10); other.Error != nil {
		return other
	}
	return resultOf(0, g.increment(db, g.keyed(k)))
}}

// increment reads a record and writes it back, with WithRecordLock or the plain code that it replaces.
func (g *generator) increment(db *gorm.DB, record any) error {
	write := func(tx *gorm.DB) error {
		return tx.Model(record).Update("n", field(reflect.ValueOf(record).Elem(), "N").Int()+1).Error
	}
	if g.locks {
		return applock.WithRecordLock(db, record, write)
	}
	return db.Transaction(func(tx *gorm.DB) error {
		if err := tx.Set(bypassCache, true).Take(record).Error; err != nil {
			return err
		}
		return write(tx)
	})
}
