package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

func TestStepsPrintWhatTheGuideShows(t *testing.T) {
	page, err := os.ReadFile("../../docs/guide.md")
	require.NoError(t, err)
	var want strings.Builder
	for _, block := range regexp.MustCompile("(?s)```text\n(.*?)```").FindAllSubmatch(page, -1) {
		want.Write(block[1])
	}

	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		var out strings.Builder
		require.NoError(t, run(t.Context(), d.Open(t), &out))
		assert.Equal(t, want.String(), out.String())
	})
}
