package differential

import (
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/testdb"
)

var deleteForms = []form{
	{name: "Delete by key", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Delete(g.keyed(g.key()))
	}},
	{name: "Delete of a stale record", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Delete(g.record(g.key()))
	}},
	{name: "Delete with the key in Model", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.keyed(g.key())).Delete(g.zero())
	}},
	{name: "Delete of a slice", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Delete(g.records(g.key(), g.key()))
	}},
	{name: "Delete with inline keys", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Delete(g.zero(), []any{g.key().id, g.key().id})
	}},
	{name: "Delete with an inline condition", run: func(g *generator, db *gorm.DB) *gorm.DB {
		query, args := g.condition(db)
		return db.Delete(g.zero(), append([]any{query}, args...)...)
	}},
	{name: "Delete by condition", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.where(db).Delete(g.zero())
	}},
	{name: "Delete of a folder's items", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Unscoped().Where("folder_id = 1").Delete(g.zero())
	}},
	{name: "Delete by key and condition", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.where(db).Delete(g.keyed(g.key()))
	}},
	{name: "Delete with no condition", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Delete(g.zero())
	}},
	{name: "Delete of all rows", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Session(&gorm.Session{AllowGlobalUpdate: true}).Delete(g.zero())
	}},
	{name: "Delete that ends in a comment", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Where("n < 3 -- open ones").Delete(g.zero())
	}},
	{name: "Delete with RETURNING", only: withReturning, run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.where(db).Clauses(clause.Returning{}).Delete(g.returnedRows())
	}},
	{name: "Delete with LIMIT", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return g.where(db).Order("code").Limit(2).Delete(g.zero())
	}},
	{name: "Delete with USING", only: on(testdb.Postgres), run: func(g *generator, db *gorm.DB) *gorm.DB {
		using := clause.From{Tables: []clause.Table{{Name: "items USING folders", Raw: true}}}
		return db.Unscoped().Clauses(using).Where("folders.number = items.folder_id AND folders.size < ?", 25).Delete(g.zero())
	}},
	{name: "Delete with a join", only: on(testdb.MySQL, testdb.SQLServer), run: func(g *generator, db *gorm.DB) *gorm.DB {
		join := clause.From{Joins: []clause.Join{{Table: clause.Table{Name: "folders"}, ON: where("folders.number = items.folder_id")}}}
		return db.Unscoped().Clauses(clause.Delete{Modifier: "items"}, join).Where("folders.size < ?", 25).Delete(g.zero())
	}},
}
