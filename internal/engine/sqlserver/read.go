package sqlserver

import (
	"context"
	"database/sql"
	"regexp"
	"strconv"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

var (
	tsqlHints = regexp.MustCompile(`(?is)\s+WITH\s*\((.*)\)\s*$`)
	// tsqlKeptHints decide which rows a write waits for. An upsert does not keep them, as GORM's MERGE
	// drops them too.
	tsqlKeptHints = regexp.MustCompile(`(?i)\b(ROWLOCK|READPAST|NOWAIT)\b`)
)

// Select uses UPDLOCK, which reads the current row, or at SNAPSHOT level fails if it has changed.
func (Engine) Select(q engine.Query, p engine.Purpose) string {
	if q.Limit > 0 {
		q.Tail, q.Limit = q.Tail+" ORDER BY 1 OFFSET 0 ROWS FETCH NEXT "+strconv.Itoa(q.Limit)+" ROWS ONLY", 0
	}
	with := func(hints ...string) string {
		hinted := q
		if own := tsqlHints.FindString(q.Table); own != "" {
			hinted.Table = strings.TrimSuffix(q.Table, own)
			if p != engine.Guess && p != engine.ForUpsert {
				hints = append(hints, tsqlKeptHints.FindAllString(own, -1)...)
			}
		}
		hinted.Table += " WITH (" + strings.Join(hints, ", ") + ")"
		return hinted.Finish("")
	}
	switch p {
	case engine.Plain:
		return q.Finish("")
	case engine.Guess:
		return with("READUNCOMMITTED")
	case engine.ForShare:
		// At SNAPSHOT level a shared lock would find the current row, and the reads after it the old one.
		return "IF EXISTS (SELECT 1 FROM sys.dm_exec_sessions WHERE session_id = @@SPID AND transaction_isolation_level = 5) " +
			with("UPDLOCK") + " ELSE " + with("REPEATABLEREAD")
	default:
		return with("UPDLOCK")
	}
}

// Columns gives "?" for a default that the user has no permission to see.
func (Engine) Columns(table string) (string, []any) {
	return "SELECT name, TYPE_NAME(system_type_id), CASE WHEN default_object_id <> 0 THEN COALESCE(OBJECT_DEFINITION(default_object_id), N'?') END " +
		"FROM sys.columns WHERE object_id = OBJECT_ID(@p1)", []any{table}
}

func (Engine) Fingerprint(column string, integer bool) string {
	if !integer {
		column = "CAST(CAST(HASHBYTES('SHA2_256', CAST(" + column + " AS varbinary(max))) AS binary(8)) AS bigint)"
	}
	return "CAST(" + column + " AS varchar(40))"
}

// OneOf searches one string, as STRING_SPLIT needs a recent compatibility level. The string is
// padded, because each length of a parameter gets a cached plan of its own.
func (Engine) OneOf(parts, list []string) clause.Expr {
	text := engine.Padded([]byte("," + strings.Join(list, ",") + ","))
	return gorm.Expr("CHARINDEX(CONCAT(N',', "+strings.Join(parts, ", ")+", N',') COLLATE Latin1_General_BIN2, ? ) > 0", string(text))
}

func (Engine) Match(_ string, columns []string, rows [][]any) clause.Expr {
	if len(columns) == 1 {
		return engine.Match(columns[0]+" IN (", rows, ")")
	}
	names, equal := make([]string, len(columns)), make([]string, len(columns))
	for i, column := range columns {
		names[i] = "applock_key" + strconv.Itoa(i)
		equal[i] = column + " = " + names[i]
	}
	return engine.Match("EXISTS (SELECT 1 FROM (VALUES", rows, ") AS applock_keys "+engine.Tuple(names)+" WHERE "+strings.Join(equal, " AND ")+")")
}

// MaxValues keeps a padded list under the 2,100 parameters of a request.
func (Engine) MaxValues() int { return 1 << 10 }

// AsText is for GUIDs, whose first eight bytes come in another order without "guid conversion=true".
func (Engine) AsText(columnType string) string {
	if columnType != "UNIQUEIDENTIFIER" {
		return ""
	}
	return "LOWER(CAST(%s AS char(36)))"
}

// CurrentReads can do nothing at SNAPSHOT level, where the server itself refuses to write a row that has changed.
func (Engine) CurrentReads(_ context.Context, _ engine.Conn, level sql.IsolationLevel, _ bool) (func(string) (string, bool), error) {
	if level != sql.LevelSnapshot {
		return nil, nil
	}
	return func(statement string) (string, bool) { return statement, false }, nil
}
