package applock_test

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// correctedAfterFirstRelease are the kinds that v0.1.0 named by their Value, and not as a UUID.
// docs/upgrading.md lists them. No other name may ever differ from a release's.
var correctedAfterFirstRelease = []string{
	"mssql.NullUniqueIdentifier", "sql.Null[mssql.UniqueIdentifier]", "sql.Null[binary UUID]", "sql.Null[upper-case UUID]", "own nullable binary UUID",
}

// recordedNames returns a release's names from one source, by their labels.
func recordedNames(t *testing.T, release, source string) map[string]string {
	text, err := os.ReadFile(filepath.Join("testdata", "names", release+".tsv"))
	require.NoError(t, err)
	names := map[string]string{}
	for line := range strings.Lines(string(text)) {
		if columns := strings.Split(strings.TrimSpace(line), "\t"); columns[0] == source {
			names[columns[1]], err = strconv.Unquote(columns[2])
			require.NoError(t, err, line)
		}
	}
	require.NotEmpty(t, names, "%s has no %s", release, source)
	return names
}

// Replicas of two releases exclude each other only if they give the same names.
func TestReleasedNames(t *testing.T) {
	t.Parallel()
	files, err := os.ReadDir(filepath.Join("testdata", "names"))
	require.NoError(t, err)
	require.GreaterOrEqual(t, len(files), 2)
	for source, names := range nameSources {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			today := names(t)
			for _, file := range files {
				release := strings.TrimSuffix(file.Name(), ".tsv")
				for label, released := range recordedNames(t, release, source) {
					kind, _, _ := strings.Cut(label, ", ")
					if release == "v0.1.0" && slices.Contains(correctedAfterFirstRelease, kind) {
						assert.NotEqual(t, released, today[label], "%s is listed as corrected", label)
					} else {
						assert.Equal(t, released, today[label], "%s, in %s", label, release)
					}
				}
			}
		})
	}
}
