package engine

import (
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// UpsertFencer can keep an upsert off rows without locking the gaps between them.
type UpsertFencer interface {
	// Fence is a condition that is true if held is, and otherwise fails its statement.
	Fence(held clause.Expression) clause.Expr
	// FenceUpsert rewrites an ON CONFLICT clause so that it fails on an existing row for which
	// held is not true. column is any column of the table.
	FenceUpsert(upsert clause.OnConflict, column clause.Column, held clause.Expression) clause.OnConflict
	// UniqueKeys is a query for the name of each unique index of a table, with each of its columns.
	// It is empty if they do not matter.
	UniqueKeys(table string) (query string, args []any)
	// FenceAborts reports whether that failure ends the transaction, and not just the statement.
	FenceAborts() bool
	// MeetsAnyUniqueKey reports whether ON CONFLICT ignores its target. DO NOTHING is then an update
	// that changes nothing, and can return the stored row.
	MeetsAnyUniqueKey() bool
	// IsMerge reports whether the upsert is a MERGE. That goes by the primary key alone, and GORM's
	// driver writes it without the clause builders.
	IsMerge() bool
}

// FenceMark is in the fence's error, in any language, and tells it from one of the statement's
// own. As a number it makes EXP overflow in every SQL mode.
const FenceMark = "710.481516"

// IsFenceError reports whether a write failed on its fence.
func IsFenceError(err error) bool { return err != nil && strings.Contains(err.Error(), FenceMark) }

// FenceInWhere evaluates fence for the rows that pass the upsert's own condition.
func FenceInWhere(upsert clause.OnConflict, fence clause.Expr) clause.OnConflict {
	if upsert.DoNothing {
		return upsert
	} else if len(upsert.Where.Exprs) > 0 {
		fence = gorm.Expr("CASE WHEN ? THEN ? ELSE false END", clause.And(upsert.Where.Exprs...), fence)
	}
	upsert.Where = clause.Where{Exprs: []clause.Expression{fence}}
	return upsert
}
