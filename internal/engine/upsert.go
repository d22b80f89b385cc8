package engine

import (
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// UpsertFencer can keep an upsert off rows without locking the gaps between them.
type UpsertFencer interface {
	Engine
	// FenceUpsert rewrites an ON CONFLICT clause so that it fails on an existing row for which
	// held is not true. column is any column of the table.
	FenceUpsert(upsert clause.OnConflict, column clause.Column, held clause.Expression) clause.OnConflict
	// UniqueKeys is a query for the name of each unique index of a table, with each of its columns.
	UniqueKeys(table string) (query string, args []any)
	// FenceAborts reports whether that failure ends the transaction, and not just the statement.
	FenceAborts() bool
	// MeetsAnyUniqueKey reports whether ON CONFLICT ignores its target. DO NOTHING is then an update
	// that changes nothing, and can return the stored row.
	MeetsAnyUniqueKey() bool
}

var _ = []UpsertFencer{(*postgres)(nil), (*mysql)(nil), sqlite{}}

// fenceMark is in the fence's error, in any language, and tells it from one of the statement's
// own. As a number it makes EXP overflow in every SQL mode.
const fenceMark = "710.481516"

// IsFenceError reports whether an upsert failed on its fence.
func IsFenceError(err error) bool { return err != nil && strings.Contains(err.Error(), fenceMark) }

func (*postgres) FenceUpsert(upsert clause.OnConflict, _ clause.Column, held clause.Expression) clause.OnConflict {
	return fenceInWhere(upsert, gorm.Expr("CAST(CASE WHEN ? THEN '1' ELSE '"+fenceMark+"' END AS integer) = 1", held))
}

func (sqlite) FenceUpsert(upsert clause.OnConflict, _ clause.Column, held clause.Expression) clause.OnConflict {
	return fenceInWhere(upsert, gorm.Expr("json_extract('1', CASE WHEN ? THEN '$' ELSE '"+fenceMark+"' END) = 1", held))
}

// fenceInWhere evaluates fence for the rows that pass the upsert's own condition.
func fenceInWhere(upsert clause.OnConflict, fence clause.Expr) clause.OnConflict {
	if upsert.DoNothing {
		return upsert
	} else if len(upsert.Where.Exprs) > 0 {
		fence = gorm.Expr("CASE WHEN ? THEN ? ELSE false END", clause.And(upsert.Where.Exprs...), fence)
	}
	upsert.Where = clause.Where{Exprs: []clause.Expression{fence}}
	return upsert
}

// FenceUpsert adds a first assignment, which sees the old row, as MySQL's upsert has no WHERE.
func (*mysql) FenceUpsert(upsert clause.OnConflict, column clause.Column, held clause.Expression) clause.OnConflict {
	fence := clause.Assignment{Column: clause.Column{Name: column.Name}, Value: gorm.Expr("IF(EXP("+fenceMark+" * IF( ? , 0, 1)) = 1, ?, NULL)", held, column)}
	upsert.DoUpdates = append(clause.Set{fence}, upsert.DoUpdates...)
	return upsert
}

func (*postgres) UniqueKeys(table string) (string, []any) {
	return "SELECT i.indexrelid::text, a.attname FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY(i.indkey) " +
		"WHERE i.indisunique AND i.indrelid = to_regclass($1)", []any{`"` + strings.ReplaceAll(table, ".", `"."`) + `"`}
}

func (*mysql) UniqueKeys(table string) (string, []any) {
	dot := strings.LastIndexByte(table, '.')
	return "SELECT index_name, COALESCE(column_name, '') FROM information_schema.STATISTICS " +
		"WHERE non_unique = 0 AND table_schema = COALESCE(NULLIF(?, ''), DATABASE()) AND table_name = ?", []any{table[:max(dot, 0)], table[dot+1:]}
}

func (sqlite) UniqueKeys(table string) (string, []any) {
	return `SELECT l.name, COALESCE(i.name, '') FROM pragma_index_list(?) l, pragma_index_info(l.name) i WHERE l."unique"`, []any{table[strings.LastIndexByte(table, '.')+1:]}
}

func (*postgres) FenceAborts() bool { return true }

func (*mysql) FenceAborts() bool { return false }

func (sqlite) FenceAborts() bool { return false }

func (*postgres) MeetsAnyUniqueKey() bool { return false }

func (*mysql) MeetsAnyUniqueKey() bool { return true }

func (sqlite) MeetsAnyUniqueKey() bool { return false }
