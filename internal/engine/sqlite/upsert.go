package sqlite

import (
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

func (e Engine) Upserts() engine.UpsertFencer { return e }

func (Engine) Fence(held clause.Expression) clause.Expr {
	return gorm.Expr("json_extract('1', CASE WHEN ? THEN '$' ELSE '"+engine.FenceMark+"' END) = 1", held)
}

func (e Engine) FenceUpsert(upsert clause.OnConflict, _ clause.Column, held clause.Expression) clause.OnConflict {
	return engine.FenceInWhere(upsert, e.Fence(held))
}

func (Engine) UniqueKeys(table string) (string, []any) {
	return `SELECT l.name, COALESCE(i.name, '') FROM pragma_index_list(?) l, pragma_index_info(l.name) i WHERE l."unique"`, []any{table[strings.LastIndexByte(table, '.')+1:]}
}

func (Engine) FenceAborts() bool { return false }

func (Engine) MeetsAnyUniqueKey() bool { return false }

func (Engine) IsMerge() bool { return false }
