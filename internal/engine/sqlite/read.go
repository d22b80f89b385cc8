package sqlite

import (
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

func (Engine) Select(q engine.Query, _ engine.Purpose) string { return q.Finish("") }

func (Engine) Fingerprint(column string, integer bool) string {
	if integer {
		return "CAST(" + column + " AS text)"
	}
	return "CASE WHEN " + column + " IS NOT NULL THEN lower(hex(" + column + ")) END"
}

func (Engine) OneOf(parts, list []string) clause.Expr {
	return gorm.Expr("("+strings.Join(parts, " || ")+") IN (SELECT value FROM json_each( ? ))", `["`+strings.Join(list, `","`)+`"]`)
}

// Match selects from the list, as only then does SQLite use an index for several columns.
func (Engine) Match(_ string, columns []string, rows [][]any) clause.Expr {
	if len(columns) == 1 {
		return engine.Match(columns[0]+" IN (", rows, ")")
	}
	return engine.Match(engine.Tuple(columns)+" IN (SELECT * FROM (VALUES", rows, "))")
}

func (Engine) MaxValues() int { return engine.MaxValues / 2 }

// Columns leaves out the types that SQLite stores as they are given.
func (Engine) Columns(table string) (string, []any) {
	return "SELECT name, CASE WHEN type LIKE '%int%' THEN 'int' ELSE '' END, dflt_value FROM pragma_table_info(?)", []any{table[strings.LastIndexByte(table, '.')+1:]}
}

func (Engine) Deadlocked(error) bool { return false }
