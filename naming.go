package applock

import (
	"fmt"
	"strings"

	"github.com/gorm-applock/applock/internal/lock"
)

// Name builds a lock name. It escapes kind and parts and joins them with ":", so that different
// parts never give the same name: Name("invoice", "a:b", 481) is "invoice:a%3Ab:481".
//
// A part may be text, an integer, a UUID, a []byte, a driver.Valuer that gives one of these, or a
// pointer to any of them. With anything else, locking the name returns [ErrInvalid] with the
// reason. The format never changes.
//
// Names are compared exactly, but a column may ignore case or trailing spaces. Name the row's key, not
// the user's spelling: "SAVE10" and "save10" can be one coupon, and are two locks.
func Name(kind string, parts ...any) string {
	var name strings.Builder
	name.WriteString(lock.Text(kind))
	for i, part := range parts {
		segment, err := lock.Segment(part)
		if err != nil {
			return lock.Unusable(fmt.Errorf("part %d of Name(%.80q): %w", i+1, kind, err))
		}
		name.WriteByte(':')
		name.WriteString(segment)
	}
	return name.String()
}
