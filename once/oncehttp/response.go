package oncehttp

import (
	"maps"
	"net/http"
	"slices"

	"github.com/gorm-applock/applock/internal/httpx"
)

// response is the stored form of an answer.
type response struct {
	httpx.Response
	// Canonical is the request's canonical fingerprint, unless that is the one in Op.Request.
	Canonical []byte `json:"canonical,omitempty"`
}

// withoutCookies returns what is stored of an answer. A cookie may be a credential.
func withoutCookies(answer httpx.Response) httpx.Response {
	isCookie := func(name string) bool { return http.CanonicalHeaderKey(name) == "Set-Cookie" }
	answer.Header = maps.Clone(answer.Header)
	maps.DeleteFunc(answer.Header, func(name string, _ [][]byte) bool { return isCookie(name) })
	answer.Added = slices.DeleteFunc(slices.Clone(answer.Added), isCookie)
	return answer
}

// isFinal reports whether an answer settles its key, rather than asks the client to try again.
func isFinal(answer httpx.Response) bool {
	switch answer.Status {
	case http.StatusRequestTimeout, http.StatusMisdirectedRequest, http.StatusLocked, http.StatusTooEarly, http.StatusTooManyRequests:
		return false
	}
	for name, values := range answer.Header {
		// On a 202 or a redirect it says when to ask for the result of work that was accepted.
		if answer.Status >= http.StatusBadRequest && len(values) > 0 && http.CanonicalHeaderKey(name) == "Retry-After" {
			return false
		}
	}
	return answer.Status < http.StatusInternalServerError
}
