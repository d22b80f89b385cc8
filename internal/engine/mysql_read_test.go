package engine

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
