package testdb

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var bytesLiteral = regexp.MustCompile(`\bx'([0-9a-f]*)'`)

// RunScript runs the statements of a file, each ended by a semicolon and an empty line.
// It rewrites x'00ff' as the engine spells bytes.
func (d *Database) RunScript(tb testing.TB, path string) {
	tb.Helper()
	script, err := os.ReadFile(path)
	require.NoError(tb, err)
	if spelling, differs := map[Engine]string{Postgres: `'\x$1'`, SQLServer: "0x$1"}[d.Engine]; differs {
		script = bytesLiteral.ReplaceAll(script, []byte(spelling))
	}
	db := d.Open(tb)
	for statement := range strings.SplitSeq(string(script), ";\n\n") {
		require.NoError(tb, db.Exec(statement).Error, path)
	}
}
