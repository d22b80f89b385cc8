package txstate

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// FuzzStatementKind checks that only a statement's first words decide its kind: not a comment
// before them, and nothing after them.
func FuzzStatementKind(f *testing.F) {
	type kind struct {
		ends, writes bool
		savepoint    string
	}
	statements := map[string]kind{
		"SELECT":                     {},
		"UPDATE t":                   {writes: true},
		"DROP TABLE t":               {ends: true},
		"drop temporary table t":     {},
		"SAVE TRANSACTION a":         {savepoint: "SAVE a"},
		"ROLLBACK TO SAVEPOINT `a1`": {writes: true, savepoint: "ROLLBACK a1"},
	}
	f.Add("traceparent='00-1'", "/*+ NO_ICP(t) */ replace(name, 'a', 'b') FROM t")
	f.Add("commit **", "/**/ release FROM t")
	f.Add("insert", "/* x */ drop")
	f.Fuzz(func(t *testing.T, comment, rest string) {
		if strings.Contains(comment, "*/") || strings.Contains(comment, "\n") {
			t.Skip()
		}
		for _, before := range []string{"", "/* " + comment + "*/", " -- " + comment + "\n", "# " + comment + "\n\t/**/"} {
			for start, want := range statements {
				sql := before + start + " " + rest
				got := kind{ends: endsSQL.MatchString(sql) && !keepsSQL.MatchString(sql), writes: writeSQL.MatchString(sql)}
				if match := savepointSQL.FindStringSubmatch(sql); match != nil {
					got.savepoint = match[1] + " " + match[2]
				}
				assert.Equal(t, want, got, sql)
			}
		}
	})
}
