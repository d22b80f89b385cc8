package mysql

import (
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

func (e *Engine) Upserts() engine.UpsertFencer { return e }

func (*Engine) Fence(held clause.Expression) clause.Expr {
	return gorm.Expr("EXP("+engine.FenceMark+" * IF( ? , 0, 1)) = 1", held)
}

// FenceUpsert adds a first assignment, which sees the old row, as MySQL's upsert has no WHERE.
func (e *Engine) FenceUpsert(upsert clause.OnConflict, column clause.Column, held clause.Expression) clause.OnConflict {
	fence := clause.Assignment{Column: clause.Column{Name: column.Name}, Value: gorm.Expr("IF( ? , ?, NULL)", e.Fence(held), column)}
	upsert.DoUpdates = append(clause.Set{fence}, upsert.DoUpdates...)
	return upsert
}

func (*Engine) UniqueKeys(table string) (string, []any) {
	return "SELECT index_name, COALESCE(column_name, '') FROM information_schema.STATISTICS WHERE non_unique = 0 AND " + ofTable, splitTable(table)
}

func (*Engine) FenceAborts() bool { return false }

func (*Engine) MeetsAnyUniqueKey() bool { return true }

func (*Engine) IsMerge() bool { return false }
