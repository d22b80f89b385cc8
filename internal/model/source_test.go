package model

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/utils/tests"

	"github.com/gorm-applock/applock/internal/engine"
)

// FuzzTableText checks that a statement's own table is found under its alias, beside a derived table of any text.
func FuzzTableText(f *testing.F) {
	db, err := gorm.Open(tests.DummyDialector{}, &gorm.Config{DryRun: true})
	require.NoError(f, err)
	aliasShape := regexp.MustCompile(`^[a-z]+\d$`) // so it is no keyword
	f.Add("l1", "SELECT 1 FROM lines AS other, c WHERE note = ' using it'")
	f.Add("join1", "lines x, lines y")
	f.Fuzz(func(t *testing.T, alias, text string) {
		referenceIn := func(tables string) (string, bool) {
			stmt := db.Table(tables).Statement
			require.NoError(t, stmt.Parse(&line{}))
			return sourceOf(stmt, Update).reference(stmt)
		}
		name, _ := referenceIn(text + " ")
		assert.NotEmpty(t, name)

		if !aliasShape.MatchString(alias) || strings.ContainsAny(text, "()") {
			return
		}
		for _, tables := range []string{"(" + text + ") d, shop.lines AS " + alias, "lines " + alias + " JOIN (" + text + ") d ON d.id = 1"} {
			name, joined := referenceIn(tables)
			assert.Equal(t, alias, name, tables)
			assert.True(t, joined, tables)
		}
	})
}

// FuzzConditionText checks that a key is never trusted beside text with an OR, however that is spaced.
func FuzzConditionText(f *testing.F) {
	f.Add("code = 'a'", " ", "code = 'b'")
	f.Add("(price > 1)", "", "(price < 0)")
	f.Fuzz(func(t *testing.T, left, space, right string) {
		if strings.Trim(space, " \t\r\n") != "" || strings.ContainsAny(left+right, "?@") {
			t.Skip()
		}
		for _, or := range []string{"OR", "or", "XOR", "||"} {
			p, err := planOf(t, "line:{ID}", Delete, func(db *gorm.DB) *gorm.DB {
				return db.Where("("+left+")"+space+or+space+"("+right+")").Delete(&line{}, 1)
			})
			require.NoError(t, err)
			assert.False(t, p.trusted)
		}
	})
}

// FuzzRowLockText checks that a subquery loses its locking clause, and a string beside it nothing.
func FuzzRowLockText(f *testing.F) {
	f.Add("due for update")
	f.Add(`it's "lock in share mode\`)
	f.Fuzz(func(t *testing.T, text string) {
		literal := "'" + strings.ReplaceAll(text, "'", "''") + "'"
		rest := func(locking string) string {
			return "WHERE id IN (SELECT id FROM t WHERE a = " + literal + " " + locking + ") AND b = " + literal
		}
		for _, locking := range []string{"FOR UPDATE", "for no key update of t, u skip locked", "FOR\nSHARE NOWAIT", "LOCK IN SHARE MODE"} {
			l := Lookup{queries: []query{{Query: engine.Query{Rest: rest(locking)}}}}
			assert.Equal(t, rest(""), l.WithoutRowLocks().queries[0].Rest)
		}
	})
}
