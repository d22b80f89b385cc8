package mysql

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEverySubqueryOfMySQLsLockingReadLocks(t *testing.T) {
	for sql, want := range map[string]string{
		"a IN (1, 2)":                                       "a IN (1, 2)",
		"a IN (SELECT f(b) FROM t) OR (c)":                  "a IN (SELECT f(b) FROM t §) OR (c)",
		"a = ((select (SELECT 1) LIMIT 1))":                 "a = ((select (SELECT 1 §) LIMIT 1 §))",
		"a = (SELECT b FROM t FOR\nUPDATE SKIP LOCKED)":     "a = (SELECT b FROM t FOR\nUPDATE SKIP LOCKED)",
		"a IN (SELECT 1 UNION ALL SELECT 2)":                "a IN ((SELECT 1  §) UNION ALL SELECT 2 §)",
		"a IN ((SELECT 1) UNION (SELECT 2))":                "a IN ((SELECT 1 §) UNION (SELECT 2 §))",
		"a IN (SELECT ')\\'' /* ) */ FROM `)`) -- (select)": "a IN (SELECT ')\\'' /* ) */ FROM `)` §) -- (select)",
	} {
		assert.Equal(t, strings.ReplaceAll(want, "§", mysqlShare), lockSubqueries(sql))
	}
}

func TestOnlyASingleQueryIsMadeALockingRead(t *testing.T) {
	for statement, want := range map[string]string{
		"SELECT 1":                             "SELECT 1\n §",
		" /* a */ select ';' ; # b":            " /* a */ select ';' \n §",
		"SELECT 1 FOR UPDATE":                  "SELECT 1 FOR UPDATE\n",
		"WITH a AS (SELECT 1) DELETE FROM t":   "WITH a AS (SELECT 1 §) DELETE FROM t\n",
		"SELECT 1 FROM `information_schema`.t": "SELECT 1 FROM `information_schema`.t",
		"SHOW TABLES":                          "SHOW TABLES",
	} {
		got, current := lockRead(statement)
		assert.Equal(t, strings.ReplaceAll(want, "§", mysqlShare), got)
		assert.True(t, current, statement)
	}
	for _, statement := range []string{"CALL f()", "SELECT 1; SELECT 2"} {
		got, current := lockRead(statement)
		assert.Equal(t, statement, got)
		assert.False(t, current, statement)
	}
}

func TestStatementBetweenCommentsIsNoComment(t *testing.T) {
	_, current := lockRead("SELECT 1; /* a */ SELECT 2 /* b */")
	assert.False(t, current)
}

// FuzzLockRead checks that a rewrite only adds brackets and locking clauses, and that no string or
// comment hides a query or a second statement from it.
func FuzzLockRead(f *testing.F) {
	f.Add("SELECT (SELECT ')') UNION SELECT 1 -- x")
	f.Add("select )) union ((")
	f.Add(`for update; \' /* "`)
	f.Add("from information_schema")
	escape := strings.NewReplacer(`\`, `\\`, "'", `\'`).Replace
	plain := strings.NewReplacer(mysqlShare, "", "(", "", ")", "", " ", "", "\n", "").Replace
	f.Fuzz(func(t *testing.T, text string) {
		if got, _ := lockRead(text); !strings.Contains(text, ";") && !strings.Contains(text, "LOCK") {
			assert.Equal(t, plain(text), plain(got))
		}

		query := "SELECT '" + escape(text) + "' /* " + strings.ReplaceAll(text, "*", "") + " */ FROM t"
		got, current := lockRead(query + ";")
		assert.Equal(t, query+"\n "+mysqlShare, got)
		assert.True(t, current)
		_, current = lockRead(query + "; " + query)
		assert.False(t, current)
	})
}
