package sqlserver

import (
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"

	"github.com/gorm-applock/applock/internal/lock"
)

// FuzzPackLocks reads the list back as the T-SQL does.
func FuzzPackLocks(f *testing.F) {
	f.Add("a|b~!", "~-|", 1)
	f.Add("🔒 ", "public", 200)
	f.Fuzz(func(t *testing.T, name, principal string, repeat int) {
		if name = strings.Repeat(name, int(uint(repeat)%300)); lock.CheckName(name) != nil || lock.CheckName(principal) != nil {
			t.Skip()
		}
		l := lock.Lock{Key: lock.Key{Name: name, Principal: principal}}
		fields := strings.Split(packLocks([]lock.Lock{l, l}), "|")
		for i, want := range []string{"01" + principal, Name(name), "01" + principal, Name(name)} {
			assert.Equal(t, want, strings.ReplaceAll(strings.ReplaceAll(fields[i], "~!", "|"), "~-", "~"))
		}
		assert.LessOrEqual(t, len(utf16.Encode([]rune(Name(name)))), 255)
	})
}
