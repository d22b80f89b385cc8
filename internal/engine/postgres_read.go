package engine

import (
	"context"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

func (*postgres) Select(q Query, p Purpose) string {
	locking := [...]string{ForUpdate: "FOR NO KEY UPDATE", ForShare: "FOR SHARE", ForUpsert: "FOR NO KEY UPDATE"}[p]
	if locking != "" && q.Of != "" {
		locking += " OF " + q.Of
	}
	return q.finish(locking)
}

func (*postgres) VerifyLocksRows() bool { return false }

func (*postgres) MayHaveSkipped(affected, matched int64) bool { return affected != matched }

func (*postgres) Fingerprint(column string, integer bool) string {
	if integer {
		return "CAST(" + column + " AS text)"
	}
	return "encode(convert_to(CAST(" + column + " AS text), 'UTF8'), 'hex')"
}

// OneOf ends in IS TRUE so that the list is hashed, and is not a join that could change the plan.
func (*postgres) OneOf(parts, list []string) clause.Expr {
	return gorm.Expr("(("+strings.Join(parts, " || ")+`) COLLATE "C" IN (SELECT unnest(string_to_array( ? , ',')))) IS TRUE`, strings.Join(list, ","))
}

// Match uses VALUES, as a list of rows would become an OR that is slow to plan. A first row of
// NULLs gives the parameters the columns' types.
func (*postgres) Match(table string, columns []string, rows [][]any) clause.Expr {
	if len(columns) == 1 {
		return match(columns[0]+" IN (", rows, ")")
	}
	nulls := make([]string, len(columns))
	for i, column := range columns {
		nulls[i] = "(SELECT " + column + " FROM " + table + " LIMIT 0)"
	}
	return match(tuple(columns)+" IN (VALUES "+tuple(nulls)+",", rows, ")")
}

func (*postgres) MaxValues() int { return maxValues }

func (*postgres) CheckLevel(ctx context.Context, c Conn) error {
	fixed, err := c.Exec(ctx, "SELECT WHERE "+pgSnapshotIsFixed)
	if err != nil || fixed == 0 {
		return err
	}
	refusal, _ := pgAnswer(pgStale)
	return refusal.Cause
}
