package differential

import (
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/testdb"
)

var (
	withReturning  = on(testdb.SQLite, testdb.Postgres, testdb.SQLServer)
	withUniqueKeys = on(testdb.SQLite, testdb.Postgres, testdb.MySQL) // GORM's MERGE matches on the primary key only
)

// onConflict returns an upsert's clause for these columns.
func (g *generator) onConflict(target ...string) clause.OnConflict {
	c := clause.OnConflict{Columns: columns(target...)}
	switch g.IntN(5) {
	case 0:
		c.DoNothing = true
	case 1:
		c.UpdateAll = true
	case 2:
		c.DoUpdates = clause.Assignments(map[string]any{"folder_id": g.folderID()})
	case 3:
		c.DoUpdates, c.Where = clause.AssignmentColumns([]string{"n"}), where("items.n < 3")
	default:
		c.DoUpdates = clause.AssignmentColumns([]string{"n", "folder_id"})
	}
	return c
}

var createForms = []form{
	{name: "Create", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Create(g.record(g.newKey()))
	}},
	{name: "Create, maybe with a stored key", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Create(g.record(g.key()))
	}},
	{name: "Create with a stored code", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Create(set(g.record(g.newKey()), "Code", g.storedCode()))
	}},
	{name: "Create of a slice", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Create(g.records(g.newKeys()...))
	}},
	{name: "Create with Omit", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Omit("FolderID").Create(g.record(g.newKey()))
	}},
	{name: "Create with RETURNING", only: withReturning, run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Clauses(clause.Returning{}).Create(g.record(g.newKey()))
	}},
	{name: "CreateInBatches", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.CreateInBatches(g.records(append(g.newKeys(), g.anyKey())[:2+g.IntN(2)]...), 1+g.IntN(2))
	}},
	{name: "Create of a map", run: func(g *generator, db *gorm.DB) *gorm.DB {
		values := g.values(g.newKey())
		g.given = append(g.given, values)
		return db.Model(g.zero()).Create(values)
	}},
	{name: "Create of maps", run: func(g *generator, db *gorm.DB) *gorm.DB {
		keys := g.newKeys()
		values := []map[string]any{g.values(keys[0]), g.values(keys[1])}
		return db.Model(g.zero()).Create(&values)
	}},
	{name: "Create with a name from SQL", run: func(g *generator, db *gorm.DB) *gorm.DB {
		values := g.values(g.newKey())
		delete(values, "FolderID")
		values["folder_id"], g.mayRefuse = gorm.Expr("1 + 1"), true
		return db.Model(g.zero()).Create(values)
	}},
	{name: "upsert", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Clauses(g.onConflict(g.schema.keyColumns()...)).Create(g.record(g.anyKey()))
	}},
	{name: "upsert of a slice", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Clauses(g.onConflict(g.schema.keyColumns()...)).Create(g.records(g.key(), g.newKey()))
	}},
	{name: "upsert of a map", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Model(g.zero()).Clauses(g.onConflict(g.schema.keyColumns()...)).Create(g.values(g.key()))
	}},
	{name: "upsert on a unique column", only: withUniqueKeys, run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Clauses(g.onConflict("code")).Create(set(g.record(g.newKey()), "Code", g.storedCode()))
	}},
	{name: "upsert of a slice on a unique column", only: withUniqueKeys, run: func(g *generator, db *gorm.DB) *gorm.DB {
		keys := g.newKeys()
		return db.Clauses(g.onConflict("code")).Create(g.slice(set(g.record(keys[0]), "Code", g.storedCode()), g.record(keys[1])))
	}},
	{name: "upsert that meets another unique key", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Clauses(g.onConflict(g.schema.keyColumns()...)).Create(set(g.record(g.anyKey()), "Code", g.storedCode()))
	}},
	{name: "upsert that divides by zero", run: func(g *generator, db *gorm.DB) *gorm.DB {
		c := clause.OnConflict{Columns: columns(g.schema.keyColumns()...), DoUpdates: clause.Assignments(map[string]any{"n": gorm.Expr("1 / (items.n - items.n)")})}
		return db.Clauses(c).Create(g.record(g.key()))
	}},
	{name: "INSERT that ignores conflicts", only: on(testdb.SQLite, testdb.MySQL), run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Clauses(clause.Insert{Modifier: g.schema.spell("OR IGNORE", "", "IGNORE", "")}).Create(g.records(g.key(), g.newKey()))
	}},
	{name: "INSERT OR REPLACE", only: on(testdb.SQLite), run: func(g *generator, db *gorm.DB) *gorm.DB {
		g.mayRefuse = true
		return db.Clauses(clause.Insert{Modifier: "OR REPLACE"}).Create(g.record(g.key()))
	}},
	{name: "Save", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Save(g.record(g.anyKey()))
	}},
	{name: "Save of a slice", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Save(g.records(g.key(), g.newKey()))
	}},
	{name: "FirstOrCreate", run: func(g *generator, db *gorm.DB) *gorm.DB {
		record := g.record(g.anyKey())
		return db.Assign(map[string]any{"n": g.number()}).FirstOrCreate(record)
	}},
}
