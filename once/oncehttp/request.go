package oncehttp

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/textproto"
	"net/url"
	"slices"
	"strings"

	"github.com/gorm-applock/applock/once"
)

const (
	maxKeyBytes   = 255
	maxScopeBytes = 1024
)

var errBodyGone = errors.New("oncehttp: Config.Scope or outer middleware has already read the body, so requests with different bodies would look alike")

// identify reads r's body and names its operation. Records outlive a deployment, so the
// formats of the resource and the fingerprint never change.
func (m *middleware) identify(w http.ResponseWriter, r *http.Request) (op once.Op, body []byte, err error) {
	scope := m.Scope(r)
	if scope == "" {
		return op, nil, &refusal{http.StatusForbidden, "The request belongs to no known client."}
	}
	if len(scope) > maxScopeBytes {
		return op, nil, fmt.Errorf("oncehttp: Config.Scope returned %d bytes and the limit is %d", len(scope), maxScopeBytes)
	}
	key, err := keyOf(r.Header)
	if err != nil {
		return op, nil, err
	}
	if body, err = readBody(w, r, m.MaxRequestBytes); err != nil {
		return op, nil, err
	}
	if len(body) == 0 && (r.ContentLength > 0 || len(r.PostForm) > 0 || r.MultipartForm != nil) {
		return op, nil, errBodyGone
	}

	return once.Op{
		// "!" sorts before the names that the handler goes on to lock, which keeps the lock
		// order. applock.Name would not do: it equates different spellings of a scope.
		Resource: "!idempotency:" + url.QueryEscape(scope) + ":" + url.QueryEscape(key),
		ID:       key,
		Request:  fingerprint(r.Method, targetOf(r), body),
	}, body, nil
}

// targetOf prefers RequestURI, as http.StripPrefix can make two routes look alike.
func targetOf(r *http.Request) string { return cmp.Or(r.RequestURI, r.URL.RequestURI()) }

func fingerprint(method, target string, body []byte) []byte {
	hash := sha256.New()
	hash.Write([]byte(method + " " + target + "\n"))
	hash.Write(body)
	return hash.Sum(nil)
}

// canonicalFingerprint is the same for all spellings of a request.
func (m *middleware) canonicalFingerprint(r *http.Request, body []byte) []byte {
	return fingerprint(r.Method, canonicalTarget(targetOf(r)), canonicalBody(textproto.MIMEHeader(r.Header), body, m.MaxRequestBytes))
}

// respelled returns the stored response if err is a conflict with another spelling of the same
// request. A record's own hash stays that of the bytes, which is all that earlier releases compare.
func respelled(err error, canonical []byte) (stored response, ok bool) {
	var conflict interface {
		Record() (requestHash, result []byte)
	}
	if !errors.As(err, &conflict) {
		return stored, false
	}
	requestHash, result := conflict.Record()
	if json.Unmarshal(result, &stored) != nil {
		return stored, false
	}
	hash := sha256.Sum256(canonical)
	return stored, bytes.Equal(stored.Canonical, canonical) || bytes.Equal(requestHash, hash[:])
}

// keyOf returns the Idempotency-Key, which may be bare or a structured-field string.
func keyOf(header http.Header) (string, error) {
	values := slices.Compact(slices.Clone(header.Values("Idempotency-Key"))) // a client that retries may add it again
	if len(values) != 1 {
		return "", &refusal{http.StatusBadRequest, "The request needs exactly one Idempotency-Key header."}
	}
	key, ok := strings.Trim(values[0], " \t"), true
	if strings.HasPrefix(key, `"`) {
		key, ok = unquote(key)
	}
	if !ok || key == "" || len(key) > maxKeyBytes || strings.ContainsFunc(key, func(c rune) bool { return c < ' ' || c > '~' }) {
		return "", &refusal{http.StatusBadRequest, fmt.Sprintf("The Idempotency-Key must be 1 to %d printable ASCII characters, bare or quoted.", maxKeyBytes)}
	}
	return key, nil
}

// unquote reads a string in which only a quote and a backslash are escaped.
func unquote(quoted string) (text string, ok bool) {
	var plain []byte
	for i := 1; i < len(quoted); i++ {
		switch quoted[i] {
		case '"':
			return string(plain), i == len(quoted)-1
		case '\\':
			if i++; i == len(quoted) || (quoted[i] != '"' && quoted[i] != '\\') {
				return "", false
			}
		}
		plain = append(plain, quoted[i])
	}
	return "", false
}

func readBody(w http.ResponseWriter, r *http.Request, limit int64) ([]byte, error) {
	if r.ContentLength > limit {
		return nil, tooLarge(limit)
	}
	if r.Body == nil {
		return nil, nil
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	var over *http.MaxBytesError
	if errors.As(err, &over) {
		return nil, tooLarge(over.Limit)
	} else if err != nil {
		return nil, &refusal{http.StatusBadRequest, "The request's body could not be read."}
	}
	return body, nil
}

func tooLarge(limit int64) error {
	return &refusal{http.StatusRequestEntityTooLarge, fmt.Sprintf("The request's body is over %d bytes.", limit)}
}
