package mysql

import (
	"strings"

	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

const mysqlShare = "LOCK IN SHARE MODE"

// Select checks an upsert with a plain read, which the fence makes good. Locking a missing row
// would lock its gap, and deadlock with the inserts of other keys.
func (*Engine) Select(q engine.Query, p engine.Purpose) string {
	locking := [...]string{engine.ForUpdate: "FOR UPDATE", engine.ForShare: mysqlShare, engine.ForUpsert: ""}[p]
	if locking != "" {
		q.With, q.Rest = lockSubqueries(q.With), lockSubqueries(q.Rest)
	}
	return q.Finish(locking)
}

func (*Engine) Fingerprint(column string, integer bool) string {
	if integer {
		return "CAST(" + column + " AS CHAR)"
	}
	return "LOWER(HEX(CAST(" + column + " AS BINARY)))"
}

func (*Engine) OneOf(parts, list []string) clause.Expr {
	rows := [][]any{{""}}
	if len(list) > 0 {
		rows = make([][]any, len(list))
		for i, text := range list {
			rows[i] = []any{text}
		}
	}
	return engine.Match("CAST(CONCAT"+engine.Tuple(parts)+" AS BINARY) IN (", rows, ")")
}

func (*Engine) Match(_ string, columns []string, rows [][]any) clause.Expr {
	return engine.Match(engine.Tuple(columns)+" IN (", rows, ")")
}

func (*Engine) MaxValues() int { return engine.MaxValues }

func (*Engine) Columns(table string) (string, []any) {
	return "SELECT column_name, data_type, column_default FROM information_schema.COLUMNS WHERE " + ofTable, splitTable(table)
}

// ofTable is a condition on the catalog, whose arguments splitTable gives.
const ofTable = "table_schema = COALESCE(NULLIF(?, ''), DATABASE()) AND table_name = ?"

func splitTable(table string) []any {
	dot := strings.LastIndexByte(table, '.')
	return []any{table[:max(dot, 0)], table[dot+1:]}
}
