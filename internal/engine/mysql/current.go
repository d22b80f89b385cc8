package mysql

import (
	"cmp"
	"context"
	"database/sql"
	"regexp"
	"slices"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
)

var (
	// mysqlToken matches brackets and set operators, and the text and comments that hide them.
	mysqlToken = regexp.MustCompile(`(?is)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|` + "`[^`]*`" +
		`|/\*.*?\*/|(?:--\s|#)[^\n]*|[();]|\b(?:select|union|except|intersect|for\s+update|for\s+share|lock\s+in)\b`)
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

// CurrentReads asks for the session's level if the transaction has none of its own. Below repeatable
// read each statement has a new snapshot, and above it each read locks.
func (m *Engine) CurrentReads(ctx context.Context, c engine.Conn, level sql.IsolationLevel, onlyWrote bool) (rewrite func(string) (string, bool), err error) {
	fixed := level == sql.LevelRepeatableRead
	if !fixed && level != sql.LevelDefault {
		return nil, nil
	}
	stored, err := m.storedPrograms(ctx, c)
	if err != nil || onlyWrote && !stored.readInWrites {
		return nil, err
	}
	if level == sql.LevelDefault {
		err = c.Row(ctx, "SELECT /*M! @@tx_isolation */ /*!50720 @@transaction_isolation */ = 'REPEATABLE-READ'", &fixed)
	}
	if err != nil || !fixed {
		return nil, err
	}
	return func(statement string) (string, bool) {
		locked, current := lockRead(statement)
		return locked, current && !slices.ContainsFunc(word.FindAllString(strings.ToLower(statement), -1), func(name string) bool { return stored.opaque[name] })
	}, nil
}

// programs describes a database's views, stored functions and triggers.
type programs struct {
	// opaque has the names of those that may read the snapshot even inside a locking read.
	opaque map[string]bool
	// readInWrites is set if a write may start the snapshot.
	readInWrites bool
}

// storedPrograms remembers its answer for as long as a survey lasts.
func (m *Engine) storedPrograms(ctx context.Context, c engine.Conn) (*programs, error) {
	s := cmp.Or(m.last.Load(), &place{server: &server{}}).server
	if known := s.programs.Load(); known != nil {
		return known, nil
	}
	found := &programs{opaque: map[string]bool{}}
	err := c.Query(ctx, `SELECT table_name, FALSE FROM information_schema.VIEWS WHERE table_schema = DATABASE()
UNION SELECT routine_name, TRUE FROM information_schema.ROUTINES WHERE routine_schema = DATABASE() AND routine_type = 'FUNCTION'
UNION SELECT '', TRUE FROM information_schema.TRIGGERS WHERE trigger_schema = DATABASE()
AND COALESCE(LOWER(action_statement) REGEXP 'select|call', TRUE)`, nil, func(rows *sql.Rows) error {
		var name string
		var inWrites bool
		err := rows.Scan(&name, &inWrites)
		found.opaque[strings.ToLower(name)] = true
		found.readInWrites = found.readInWrites || inWrites
		return err
	})
	if err == nil {
		s.programs.Store(found)
	}
	return found, err
}

var (
	word      = regexp.MustCompile(`[\pL\pN_$]+`)
	firstWord = regexp.MustCompile(`(?s)^(?:\s|\(|/\*.*?\*/|(?:--\s|#)[^\n]*)*(\w*)`)
	// The catalog has no snapshot, and MySQL refuses to lock it.
	catalog = regexp.MustCompile(`(?i)\b(?:from|join)\W+(?:information|performance)_schema\b`)
	// afterEnd is what may follow a statement's semicolon.
	afterEnd = regexp.MustCompile(`^(?:[\s;]|/\*(?:[^*]|\*+[^*/])*\*+/|(?:--\s|#)[^\n]*)*$`)
)

// lockRead makes a query a locking read. It cannot do that for a procedure, or for several statements.
func lockRead(statement string) (_ string, current bool) {
	verb := strings.ToLower(firstWord.FindStringSubmatch(statement)[1])
	for _, at := range mysqlToken.FindAllStringIndex(statement, -1) {
		if statement[at[0]] != ';' {
			continue
		} else if !afterEnd.MatchString(statement[at[0]:]) {
			return statement, false
		}
		statement = statement[:at[0]]
		break
	}
	if verb != "select" && verb != "with" || readsCatalog(statement) {
		return statement, !slices.Contains([]string{"call", "execute", "table", "set", "do", "begin"}, verb)
	}
	locked := lockSubqueries("(" + statement + "\n)")
	return locked[1 : len(locked)-1], true
}

// readsCatalog ignores what strings and comments say.
func readsCatalog(statement string) bool {
	return catalog.MatchString(statement) && catalog.MatchString(mysqlToken.ReplaceAllStringFunc(statement, func(token string) string {
		if strings.ContainsAny(token[:1], "'/-#") {
			return " "
		}
		return token
	}))
}
