package engine

import (
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm/clause"
)

const mysqlShare = "LOCK IN SHARE MODE"

// Select checks an upsert with a plain read, which the fence makes good. Locking a missing row
// would lock its gap, and deadlock with the inserts of other keys.
func (*mysql) Select(q Query, p Purpose) string {
	locking := [...]string{ForUpdate: "FOR UPDATE", ForShare: mysqlShare, ForUpsert: ""}[p]
	if locking != "" {
		q.Rest = lockSubqueries(q.Rest)
	}
	return q.finish(locking)
}

var (
	// mysqlToken matches brackets and set operators, and the text and comments that hide them.
	mysqlToken = regexp.MustCompile(`(?is)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|` + "`[^`]*`" +
		`|/\*.*?\*/|(?:--\s|#)[^\n]*|[()]|\b(?:select|union|except|intersect|for\s+update|for\s+share|lock\s+in)\b`)
	selectWord = regexp.MustCompile(`(?i)\bselect\b`)
)

// lockSubqueries makes each subquery a locking read, as it is in a write. In a SELECT it would
// read the snapshot, whatever the outer query locks.
func lockSubqueries(sql string) string {
	if !selectWord.MatchString(sql) {
		return sql
	}
	const none = -1
	var out []byte
	// unlocked has, for each open bracket, where in out its SELECT starts, unless that locks already.
	unlocked, copied := []int{none}, 0
	for _, at := range mysqlToken.FindAllStringIndex(sql, -1) {
		out, copied = append(out, sql[copied:at[0]]...), at[0]
		last := len(unlocked) - 1
		switch strings.ToLower(strings.Fields(sql[at[0]:at[1]])[0]) {
		case "(":
			unlocked = append(unlocked, none)
		case "select":
			unlocked[last] = len(out)
		case "for", "lock":
			unlocked[last] = none
		case "union", "except", "intersect":
			if unlocked[last] != none {
				out = append(slices.Insert(out, unlocked[last], '('), " "+mysqlShare+") "...)
			}
			unlocked[last] = none
		case ")":
			if unlocked[last] != none {
				out = append(out, " "+mysqlShare...)
			}
			unlocked = unlocked[:max(last, 1)]
		}
	}
	return string(out) + sql[copied:]
}

func (*mysql) CurrentRead() clause.Locking {
	return clause.Locking{Strength: clause.LockingStrengthShare}
}

func (*mysql) VerifyLocksRows() bool { return false }

// MayHaveSkipped cannot go by a count of changed rows, so the check of a write locks what it reads.
// Below repeatable read that still lets a new row change a subquery.
func (*mysql) MayHaveSkipped(affected, matched int64) bool { return affected == 0 && matched > 0 }

func (*mysql) Fingerprint(column string, integer bool) string {
	if integer {
		return "CAST(" + column + " AS CHAR)"
	}
	return "LOWER(HEX(CAST(" + column + " AS BINARY)))"
}

func (*mysql) OneOf(parts, list []string) clause.Expr {
	rows := [][]any{{""}}
	if len(list) > 0 {
		rows = make([][]any, len(list))
		for i, text := range list {
			rows[i] = []any{text}
		}
	}
	return match("CAST(CONCAT"+tuple(parts)+" AS BINARY) IN (", rows, ")")
}

func (*mysql) Match(_ string, columns []string, rows [][]any) clause.Expr {
	return match(tuple(columns)+" IN (", rows, ")")
}

func (*mysql) MaxValues() int { return maxValues }
