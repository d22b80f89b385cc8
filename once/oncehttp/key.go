package oncehttp

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/gorm-applock/applock/internal/httpx"
)

const (
	keyHeader   = "Idempotency-Key"
	maxKeyBytes = 255
)

// The grammar of RFC 9651, for an item that is a string. Its parameters mean nothing to us.
const (
	stringText = `(?:[^"\\]|\\["\\])*`
	bareItem   = `%?"` + stringText + `"|[\w!#$%&'*+.^|~:/=?@\x60-]+`
	parameter  = `; *[a-z*][a-z0-9_.*-]*(?:=(?:` + bareItem + `))?`
)

var (
	stringItem = regexp.MustCompile(`^"(` + stringText + `)"(?:` + parameter + `)*$`)
	unescape   = strings.NewReplacer(`\"`, `"`, `\\`, `\`)

	errBadKey = httpx.Refuse(http.StatusBadRequest, "key-invalid",
		fmt.Sprintf("The Idempotency-Key must be 1 to %d printable ASCII characters, bare or quoted.", maxKeyBytes))
)

// keyOf returns the Idempotency-Key, which may be bare or a structured-field string.
func keyOf(header http.Header) (string, error) {
	values := slices.Compact(slices.Clone(header.Values(keyHeader))) // a client that retries may add it again
	if len(values) == 0 {
		return "", httpx.Refuse(http.StatusBadRequest, "key-missing", "The request needs an Idempotency-Key header.")
	} else if len(values) > 1 {
		return "", httpx.Refuse(http.StatusBadRequest, "key-invalid", "The request has more than one Idempotency-Key.")
	}
	key := strings.Trim(values[0], " \t")
	if strings.HasPrefix(key, `"`) {
		item := stringItem.FindStringSubmatch(key)
		if item == nil {
			return "", errBadKey
		}
		key = unescape.Replace(item[1])
	}
	if key == "" || len(key) > maxKeyBytes || strings.ContainsFunc(key, func(c rune) bool { return c < ' ' || c > '~' }) {
		return "", errBadKey
	}
	return key, nil
}
