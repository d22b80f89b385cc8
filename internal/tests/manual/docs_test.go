package manual_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func filesEndingIn(t *testing.T, suffix string) map[string]string {
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, suffix) {
			return err
		}
		text, err := os.ReadFile(path)
		files[path] = string(text)
		return err
	}))
	return files
}

func blocks(language, page string) (found []string) {
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(page, -1) {
		found = append(found, match[1])
	}
	return found
}

func words(text string) string { return strings.Join(strings.Fields(text), " ") }

// Each paragraph of Go in the manual is an excerpt of a file that compiles.
func TestManualQuotesCompiledCode(t *testing.T) {
	var source string
	for _, text := range filesEndingIn(t, ".go") {
		source += words(text)
	}
	excerpts := 0
	for path, page := range filesEndingIn(t, ".md") {
		for _, block := range blocks("go", page) {
			for excerpt := range strings.SplitSeq(block, "\n\n") {
				excerpts++
				assert.True(t, strings.Contains(source, words(excerpt)), "%s quotes code that no file has:\n%s", path, excerpt)
			}
		}
	}
	assert.NotZero(t, excerpts)
}

// anchors returns the ids that GitHub gives to the headings of a page.
func anchors(page string) (ids []string) {
	page = regexp.MustCompile("(?s)```.*?```").ReplaceAllString(page, "")
	punctuation, seen := regexp.MustCompile(`[^\pL\pN_ -]`), map[string]int{}
	for _, heading := range regexp.MustCompile(`(?m)^#+ +(.*\S)`).FindAllStringSubmatch(page, -1) {
		id := strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-")
		if seen[id]++; seen[id] > 1 {
			id += "-" + strconv.Itoa(seen[id]-1)
		}
		ids = append(ids, id)
	}
	return ids
}

func TestManualLinksToFilesAndHeadingsThatExist(t *testing.T) {
	code := regexp.MustCompile("(?s)```.*?```|`.*?`")
	pages := filesEndingIn(t, ".md")
	for path, page := range pages {
		for _, link := range regexp.MustCompile(`\]\(([\w./-]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(code.ReplaceAllString(page, ""), -1) {
			target, anchor := path, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			_, err := os.Stat(target)
			if assert.NoError(t, err, path) && anchor != "" && strings.HasSuffix(target, ".md") {
				assert.Contains(t, anchors(pages[target]), anchor, "%s links to a heading that %s lacks", path, target)
			}
		}
	}
}

func TestManualsProcedureSharesTheLock(t *testing.T) {
	procedure := blocks("sql", filesEndingIn(t, ".md")[filepath.Join("docs", "engines.md")])[0]
	world.Each(t, func(w *world.World) {
		pool := world.SQLDB(w, w.Rival)
		_, err := pool.Exec(procedure)
		require.NoError(w, err)
		require.NoError(w, applock.WithAppLock(w.DB, applock.Name("invoice", 481), func(*gorm.DB) error {
			_, err := pool.Exec("EXEC finalize_invoice 481")
			assert.ErrorContains(w, err, "not granted")
			return nil
		}))
		_, err = pool.Exec("EXEC finalize_invoice 481")
		assert.NoError(w, err)
	}, testdb.SQLServer)
}
