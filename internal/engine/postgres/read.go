package postgres

import (
	"context"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

func (*Engine) Select(q engine.Query, p engine.Purpose) string {
	locking := [...]string{engine.ForUpdate: "FOR NO KEY UPDATE", engine.ForShare: "FOR SHARE", engine.ForUpsert: "FOR NO KEY UPDATE"}[p]
	if locking != "" && q.Of != "" {
		locking += " OF " + q.Of
	}
	return q.Finish(locking)
}

func (*Engine) Fingerprint(column string, integer bool) string {
	if integer {
		return "CAST(" + column + " AS text)"
	}
	return "encode(convert_to(CAST(" + column + " AS text), 'UTF8'), 'hex')"
}

// OneOf ends in IS TRUE so that the list is hashed, and is not a join that could change the plan.
func (*Engine) OneOf(parts, list []string) clause.Expr {
	return gorm.Expr("(("+strings.Join(parts, " || ")+`) COLLATE "C" IN (SELECT unnest(string_to_array( ? , ',')))) IS TRUE`, strings.Join(list, ","))
}

// Match uses VALUES, as a list of rows would become an OR that is slow to plan. A first row of
// NULLs gives the parameters the columns' types.
func (*Engine) Match(table string, columns []string, rows [][]any) clause.Expr {
	if len(columns) == 1 {
		return engine.Match(columns[0]+" IN (", rows, ")")
	}
	nulls := make([]string, len(columns))
	for i, column := range columns {
		nulls[i] = "(SELECT " + column + " FROM " + table + " LIMIT 0)"
	}
	return engine.Match(engine.Tuple(columns)+" IN (VALUES "+engine.Tuple(nulls)+",", rows, ")")
}

func (*Engine) MaxValues() int { return engine.MaxValues }

func (*Engine) CheckLevel(ctx context.Context, c engine.Conn) error {
	fixed, err := c.Exec(ctx, "SELECT WHERE "+pgSnapshotIsFixed)
	if err != nil || fixed == 0 {
		return err
	}
	refusal, _ := pgAnswer(pgStale)
	return refusal.Cause
}

// Columns gives a domain's column the type and the default of the domain.
func (*Engine) Columns(table string) (string, []any) {
	return "SELECT a.attname, COALESCE(b.typname, t.typname), COALESCE(pg_get_expr(d.adbin, d.adrelid), t.typdefault) FROM pg_attribute a " +
		"JOIN pg_type t ON t.oid = a.atttypid LEFT JOIN pg_type b ON b.oid = t.typbasetype " +
		"LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum WHERE a.attrelid = to_regclass($1) AND a.attnum > 0", []any{quoteTable(table)}
}

func quoteTable(table string) string { return `"` + strings.ReplaceAll(table, ".", `"."`) + `"` }
