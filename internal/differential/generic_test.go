package differential

import (
	"gorm.io/gorm"
)

func genericForms[M any]() []form {
	return []form{
		{name: "G.Create", run: func(g *generator, db *gorm.DB) *gorm.DB {
			result := gorm.WithResult()
			err := gorm.G[M](db, result).Create(db.Statement.Context, g.record(g.newKey()).(*M))
			return resultOf(int(result.RowsAffected), err)
		}},
		{name: "G.Create as an upsert", run: func(g *generator, db *gorm.DB) *gorm.DB {
			return resultOf(0, gorm.G[M](db, g.onConflict(g.schema.keyColumns()...)).Create(db.Statement.Context, g.record(g.anyKey()).(*M)))
		}},
		{name: "G.CreateInBatches", run: func(g *generator, db *gorm.DB) *gorm.DB {
			return resultOf(0, gorm.G[M](db).CreateInBatches(db.Statement.Context, g.records(g.newKeys()...).(*[]M), 1))
		}},
		{name: "G.Update", run: func(g *generator, db *gorm.DB) *gorm.DB {
			column, value := g.assignment()
			return resultOf(addConditions(g, db, gorm.G[M](db)).Update(db.Statement.Context, column, value))
		}},
		{name: "G.Updates", run: func(g *generator, db *gorm.DB) *gorm.DB {
			if g.hook == hookMovesRow {
				g.hook = hookIdles // a hook cannot set a field of a struct passed by value
			}
			return resultOf(addConditions(g, db, gorm.G[M](db)).Omit("Code").Updates(db.Statement.Context, *g.record(key{}).(*M)))
		}},
		{name: "G.Delete", run: func(g *generator, db *gorm.DB) *gorm.DB {
			return resultOf(addConditions(g, db, gorm.G[M](db)).Delete(db.Statement.Context))
		}},
	}
}
