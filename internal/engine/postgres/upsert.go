package postgres

import (
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

func (e *Engine) Upserts() engine.UpsertFencer { return e }

func (*Engine) Fence(held clause.Expression) clause.Expr {
	return gorm.Expr("CAST(CASE WHEN ? THEN '1' ELSE '"+engine.FenceMark+"' END AS integer) = 1", held)
}

func (e *Engine) FenceUpsert(upsert clause.OnConflict, _ clause.Column, held clause.Expression) clause.OnConflict {
	return engine.FenceInWhere(upsert, e.Fence(held))
}

func (*Engine) UniqueKeys(table string) (string, []any) {
	return "SELECT i.indexrelid::text, a.attname FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY(i.indkey) " +
		"WHERE i.indisunique AND i.indrelid = to_regclass($1)", []any{quoteTable(table)}
}

func (*Engine) FenceAborts() bool { return true }

func (*Engine) MeetsAnyUniqueKey() bool { return false }

func (*Engine) IsMerge() bool { return false }
