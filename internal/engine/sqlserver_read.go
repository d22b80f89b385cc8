package engine

import (
	"regexp"
	"strconv"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

var (
	tsqlHints = regexp.MustCompile(`(?is)\s+WITH\s*\((.*)\)\s*$`)
	// tsqlKeptHints decide which rows a write waits for. An upsert does not keep them: GORM's MERGE
	// drops them too, and the server refuses READPAST with HOLDLOCK.
	tsqlKeptHints = regexp.MustCompile(`(?i)\b(ROWLOCK|READPAST|NOWAIT)\b`)
)

// Select uses UPDLOCK, which reads the current row, or at SNAPSHOT level fails if it has changed.
func (sqlServer) Select(q Query, p Purpose) string {
	if q.Limit > 0 {
		q.Tail, q.Limit = q.Tail+" ORDER BY 1 OFFSET 0 ROWS FETCH NEXT "+strconv.Itoa(q.Limit)+" ROWS ONLY", 0
	}
	with := func(hints ...string) string {
		hinted := q
		if own := tsqlHints.FindString(q.Table); own != "" {
			if hinted.Table = strings.TrimSuffix(q.Table, own); p != Guess && p != ForUpsert {
				hints = append(hints, tsqlKeptHints.FindAllString(own, -1)...)
			}
		}
		hinted.Table += " WITH (" + strings.Join(hints, ", ") + ")"
		return hinted.finish("")
	}
	switch p {
	case Plain:
		return q.finish("")
	case Guess:
		return with("READUNCOMMITTED")
	case ForUpsert:
		return with("UPDLOCK", "HOLDLOCK")
	case ForShare:
		// At SNAPSHOT level a shared lock would find the current row, and the reads after it the old one.
		return "IF EXISTS (SELECT 1 FROM sys.dm_exec_sessions WHERE session_id = @@SPID AND transaction_isolation_level = 5) " +
			with("UPDLOCK") + " ELSE " + with("REPEATABLEREAD")
	default:
		return with("UPDLOCK")
	}
}

func (sqlServer) ReadsUncommitted() {}

func (sqlServer) VerifyLocksRows() bool { return true }

func (sqlServer) MayHaveSkipped(affected, matched int64) bool { return affected != matched }

func (sqlServer) Fingerprint(column string, integer bool) string {
	if !integer {
		column = "CAST(CAST(HASHBYTES('SHA2_256', CAST(" + column + " AS varbinary(max))) AS binary(8)) AS bigint)"
	}
	return "CAST(" + column + " AS varchar(40))"
}

// OneOf searches one string, as STRING_SPLIT needs a recent compatibility level. The string is
// padded, because each length of a parameter gets a cached plan of its own.
func (sqlServer) OneOf(parts, list []string) clause.Expr {
	text := padded([]byte("," + strings.Join(list, ",") + ","))
	return gorm.Expr("CHARINDEX(CONCAT(N',', "+strings.Join(parts, ", ")+", N',') COLLATE Latin1_General_BIN2, ? ) > 0", string(text))
}

func (sqlServer) Match(_ string, columns []string, rows [][]any) clause.Expr {
	if len(columns) == 1 {
		return match(columns[0]+" IN (", rows, ")")
	}
	names, equal := make([]string, len(columns)), make([]string, len(columns))
	for i, column := range columns {
		names[i] = "applock_key" + strconv.Itoa(i)
		equal[i] = column + " = " + names[i]
	}
	return match("EXISTS (SELECT 1 FROM (VALUES", rows, ") AS applock_keys "+tuple(names)+" WHERE "+strings.Join(equal, " AND ")+")")
}

// MaxValues keeps a padded list under the 2,100 parameters of a request.
func (sqlServer) MaxValues() int { return 1 << 10 }

// AsText is for GUIDs, whose first eight bytes come in another order without "guid conversion=true".
func (sqlServer) AsText(columnType string) string {
	if columnType != "UNIQUEIDENTIFIER" {
		return ""
	}
	return "LOWER(CAST(%s AS char(36)))"
}
