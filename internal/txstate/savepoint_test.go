package txstate

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/lock"
)

// In a script a single letter adds a function, and all else is SQL.
func TestSavepointsDropFunctions(t *testing.T) {
	for script, want := range map[string]string{
		"a|SAVEPOINT s|b|ROLLBACK TO SAVEPOINT s|c":                       "ac",
		"a|SAVE TRANSACTION s|b|ROLLBACK TRANSACTION s|c":                 "ac",
		"a|save tran [s];|b| /* why */ rollback tran S;":                  "a",
		"a|-- why\nSAVEPOINT `s`|b|ROLLBACK WORK TO \"s\"":                "a",
		"SAVEPOINT s|a|ROLLBACK TO s|b":                                   "b",
		"a|SAVEPOINT s|b|ROLLBACK TO s|c|ROLLBACK TO s":                   "a",
		"a|SAVEPOINT s|b|SAVEPOINT t|c|ROLLBACK TO s":                     "a",
		"a|SAVEPOINT s|b|SAVEPOINT s|c|ROLLBACK TO s":                     "ab",
		"a|SAVEPOINT s|b|SAVEPOINT s|c|RELEASE SAVEPOINT s|ROLLBACK TO s": "a",
		"a|SAVEPOINT s|b|RELEASE s":                                       "ab",
		"a|SAVEPOINT total|b|SAVEPOINT transfer|c|ROLLBACK TO transfer":   "ab",
		"a|SAVEPOINT savepoint_1|b|ROLLBACK TO savepoint_1":               "a",
		"a|ROLLBACK": "",
		"a|UPDATE notes SET text = 'ROLLBACK TO s'|SELECT 1 /* x */|rollback_it": "a",
	} {
		var c Record
		var ran string
		for step := range strings.SplitSeq(script, "|") {
			if len(step) == 1 {
				require.NoError(t, c.AfterCommit(func() { ran += step }))
			} else {
				require.NoError(t, c.NoteSavepoint(step))
			}
		}
		runInOrder(c.takeAfterCommit())
		assert.Equal(t, want, ran, script)
	}
}

func TestFunctionsAreTakenOnce(t *testing.T) {
	var tx Record
	require.False(t, tx.hasAfterCommit())
	require.NoError(t, tx.AfterCommit(func() {}))
	require.True(t, tx.hasAfterCommit())
	require.Len(t, tx.takeAfterCommit(), 1)
	require.Empty(t, tx.takeAfterCommit())
	require.ErrorIs(t, tx.AfterCommit(func() {}), lock.ErrNoTransaction)
}
