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
//
// Text is put in Unicode NFC, with "%" as "%25" and ":" as "%3A". An integer is decimal, and a
// []byte is hexadecimal. A UUID is a 16-byte array whose String has a UUID's shape, also in a type
// like uuid.NullUUID, and is that string in lower case. You need not use Name: any 1 to 4,096 bytes
// of valid UTF-8 without NUL are a name.
//
// Other programs can share a lock, because what the server sees never changes either. Hashes are
// over UTF-8.
//
//   - SQL Server sees a name of up to 255 UTF-16 units unchanged. Of a longer one it sees the first
//     167 units, with U+FFFD for a split surrogate pair, and then the padded standard Base64 of the
//     name's SHA-512. To take several ASCII names in the plugin's order, sort them with COLLATE
//     Latin1_General_BIN2.
//   - PostgreSQL sees the first 8 bytes of the name's SHA-256, as a signed little-endian number:
//     "invoice:481" is -434184930257367911. A [Principal] other than "public" is hashed in front,
//     with a NUL after it.
//   - MySQL sees the SHA-256 of DATABASE(), NUL, the principal, NUL and the name, in lower-case
//     hexadecimal: "invoice:481" in the database billing starts with d06d73739ced6367.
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
