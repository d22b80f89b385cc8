package engine

import (
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

func (sqlite) Select(q Query, _ Purpose) string { return q.finish("") }

func (sqlite) VerifyLocksRows() bool { return true }

func (sqlite) MayHaveSkipped(affected, matched int64) bool { return affected < matched }

func (sqlite) Fingerprint(column string, integer bool) string {
	if integer {
		return "CAST(" + column + " AS text)"
	}
	return "CASE WHEN " + column + " IS NOT NULL THEN lower(hex(" + column + ")) END"
}

func (sqlite) OneOf(parts, list []string) clause.Expr {
	return gorm.Expr("("+strings.Join(parts, " || ")+") IN (SELECT value FROM json_each( ? ))", `["`+strings.Join(list, `","`)+`"]`)
}

// Match selects from the list, as only then does SQLite use an index for several columns.
func (sqlite) Match(_ string, columns []string, rows [][]any) clause.Expr {
	if len(columns) == 1 {
		return match(columns[0]+" IN (", rows, ")")
	}
	return match(tuple(columns)+" IN (SELECT * FROM (VALUES", rows, "))")
}

func (sqlite) MaxValues() int { return maxValues / 2 }
