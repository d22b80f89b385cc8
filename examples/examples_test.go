package examples_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

// Each example checks its own result, and exits non-zero if that is wrong.
func TestExamplesRunOnEveryEngine(t *testing.T) {
	programs := t.TempDir()
	built, err := exec.Command("go", "build", "-o", programs, "./invoice", "./transfer", "./monthend", "./singleton", "./shards").CombinedOutput()
	require.NoError(t, err, "%s", built)

	for example, says := range map[string]string{
		"invoice":   "every invoice was charged once",
		"transfer":  "The total was 30000 cents and is 30000",
		"monthend":  "\n    6 ",
		"singleton": "replica 3 (late) ran the job 0 times\nAt each tick, 50 customers got 50 reminders",
		"shards":    "all 6 shards have an owner.\nNo duty ever had two writers",
	} {
		t.Run(example, func(t *testing.T) {
			testdb.Each(t, func(t *testing.T, d *testdb.Database) {
				var args []string
				if d.Engine != testdb.SQLite {
					args = []string{"-dsn", d.DSN}
				}
				output, err := exec.Command(filepath.Join(programs, example), args...).CombinedOutput()
				assert.NoError(t, err)
				assert.Contains(t, string(output), says)
			})
		})
	}
}
