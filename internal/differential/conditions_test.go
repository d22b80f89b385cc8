package differential

import (
	"database/sql"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// condition returns the arguments of a Where. Subqueries start from db.
func (g *generator) condition(db *gorm.DB) (query any, args []any) {
	db = db.Session(&gorm.Session{NewDB: true})
	id, n := g.key().id, g.IntN(5)
	choice := pick(g.Rand,
		[]any{"folder_id = 1"},
		[]any{"folder_id = ?", g.folderID()},
		[]any{"folder_id IS NULL"},
		[]any{"n >= ?", n},
		[]any{"n < @n OR folder_id = @folder", sql.Named("n", n), sql.Named("folder", 2)},
		[]any{"n = 0 or\nn = 3"},
		[]any{"n /* it's few */ < 3"},
		[]any{"n > 0 -- not the first\n"},
		[]any{"id = ?", id},
		[]any{"items.id IN ?", []any{id, g.key().id}},
		[]any{"code = ?", g.storedCode()},
		[]any{"code LIKE ?", "c%"},
		[]any{"folder_id IN (?)", db.Model(&folder{}).Select("number").Where("size >= ?", 20)},
		[]any{"id IN (SELECT item_id FROM parts)"},
		[]any{"EXISTS (SELECT 1 FROM folders WHERE number = items.folder_id AND size < 25)"},
		// No update by condition sets shelf. If one did, MariaDB's result would depend on its plan.
		[]any{"n = (SELECT m FROM (SELECT MAX(shelf) AS m FROM items) AS highest)"},
		[]any{map[string]any{"folder_id": []int{1, 3}}},
		[]any{clause.Eq{Column: clause.PrimaryColumn, Value: id}},
		[]any{clause.Or(clause.Gt{Column: "n", Value: n}, clause.Eq{Column: "folder_id", Value: nil})},
		[]any{db.Where("n = ?", n).Or("folder_id = ?", 2)},
		[]any{set(g.zero(), "N", int64(1+n))},
	)
	return choice[0], choice[1:]
}

// chain is the part that the classic and the generic API have in common.
type chain[C any] interface {
	Where(query any, args ...any) C
	Or(query any, args ...any) C
	Not(query any, args ...any) C
}

// addConditions adds one or two conditions to c.
func addConditions[C chain[C]](g *generator, db *gorm.DB, c chain[C]) C {
	query, args := g.condition(db)
	first := pick(g.Rand, c.Where, c.Where, c.Where, c.Not)(query, args...)
	if g.IntN(2) == 0 {
		return first
	}
	query, args = g.condition(db)
	return pick(g.Rand, first.Where, first.Or, first.Or, first.Not)(query, args...)
}

// where adds conditions, at times through a scope or without soft delete.
func (g *generator) where(db *gorm.DB) *gorm.DB {
	switch g.IntN(8) {
	case 0:
		n := g.IntN(4)
		return db.Scopes(func(db *gorm.DB) *gorm.DB { return db.Where("n > ?", n) })
	case 1:
		db = db.Unscoped()
	}
	return addConditions(g, db, db)
}

// matching starts a statement on the rows that match some conditions.
func (g *generator) matching(db *gorm.DB) *gorm.DB { return g.where(db.Model(g.zero())) }
