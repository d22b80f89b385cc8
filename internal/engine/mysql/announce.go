package mysql

import (
	"encoding/hex"
	"fmt"
	"regexp"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// mysqlAnnouncement is a comment for the statement that asks for key. The process list shows it for
// as long as that waits.
func mysqlAnnouncement(r engine.Request, key lock.Key) string {
	if !r.Announce {
		return ""
	}
	return fmt.Sprintf(" /* name %x */", key.Principal+"\x00"+key.Name)
}

var mysqlAnnounced = regexp.MustCompile(`/\* name ([0-9a-f]+) \*/`)

func mysqlReadAnnouncements(statement string) (keys []lock.Key) {
	for _, match := range mysqlAnnounced.FindAllStringSubmatch(statement, -1) {
		text, _ := hex.DecodeString(match[1])
		principal, name, _ := strings.Cut(string(text), "\x00")
		keys = append(keys, lock.Key{Name: name, Principal: principal})
	}
	return keys
}
