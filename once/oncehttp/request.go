package oncehttp

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/textproto"
	"net/url"

	"github.com/gorm-applock/applock/internal/httpx"
	"github.com/gorm-applock/applock/once"
)

const maxScopeBytes = 1024

// resourcePrefix sorts before the names that the handler goes on to lock, which keeps the lock order.
const resourcePrefix = "!idempotency:"

var errBodyGone = errors.New("oncehttp: Config.Scope or outer middleware has already read the body, so requests with different bodies would look alike")

// identify reads r's body and names its operation. Records outlive a deployment, so the
// formats of the resource and the fingerprint never change.
func (m *middleware) identify(w http.ResponseWriter, r *http.Request) (op once.Op, body []byte, err error) {
	scope := m.config.Scope(r)
	if scope == "" {
		return op, nil, httpx.Refuse(http.StatusForbidden, "client-unknown", "The request belongs to no known client.")
	}
	if len(scope) > maxScopeBytes {
		return op, nil, fmt.Errorf("oncehttp: Config.Scope returned %d bytes and the limit is %d", len(scope), maxScopeBytes)
	}
	key, err := keyOf(r.Header)
	if err != nil {
		return op, nil, err
	}
	if body, err = httpx.ReadBody(w, r, m.config.MaxRequestBytes); err != nil {
		return op, nil, err
	}
	if len(body) == 0 && (r.ContentLength > 0 || len(r.PostForm) > 0 || r.MultipartForm != nil) {
		return op, nil, errBodyGone
	}

	return once.Op{
		// applock.Name would not do: it equates different spellings of a scope.
		Resource: resourcePrefix + url.QueryEscape(scope) + ":" + url.QueryEscape(key),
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
	return fingerprint(r.Method, canonicalTarget(targetOf(r)), canonicalBody(textproto.MIMEHeader(r.Header), body, m.config.MaxRequestBytes))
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
