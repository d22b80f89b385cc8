package httpx

import (
	"encoding/json"
	"errors"
	"net/http"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
)

// problemTypes starts each problem's type. Clients compare types, so it never changes.
const problemTypes = "https://github.com/gorm-applock/applock#"

// Problem is an error whose text is fit for the client.
type Problem struct {
	status       int
	kind, detail string
}

// Refuse returns a [Problem] whose type ends in kind.
func Refuse(status int, kind, detail string) error { return &Problem{status, kind, detail} }

func (p *Problem) Error() string { return p.detail }

// Status is the status that [WriteError] gives to err.
func Status(err error) int { return explain(err).status }

// WriteError answers with application/problem+json. It does not disclose err's text, which can
// name resources and their holders.
func WriteError(w http.ResponseWriter, err error) {
	p, kind := explain(err), "about:blank"
	if p.kind != "" {
		kind = problemTypes + p.kind
	}
	w.Header().Del("Content-Length")
	w.Header().Set("Content-Type", "application/problem+json")
	if p.status == http.StatusConflict || p.status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	w.WriteHeader(p.status)
	_ = json.NewEncoder(w).Encode(struct {
		Type   string `json:"type"`
		Title  string `json:"title"`
		Status int    `json:"status"`
		Detail string `json:"detail,omitempty"`
	}{kind, http.StatusText(p.status), p.status, p.detail})
}

func explain(err error) *Problem {
	var p *Problem
	switch {
	case err == nil:
		return &Problem{status: http.StatusOK}
	case errors.As(err, &p):
		return p
	case errors.Is(err, once.ErrConflict):
		return &Problem{http.StatusUnprocessableEntity, "key-reused", "The idempotency key was already used for another request."}
	case errors.Is(err, applock.ErrCommitUnknown):
		return &Problem{http.StatusServiceUnavailable, "commit-unknown", "The request may or may not have taken effect."}
	case errors.Is(err, applock.ErrTimeout), errors.Is(err, applock.ErrDeadlock):
		return &Problem{http.StatusServiceUnavailable, "busy", "The resource is busy."}
	case errors.Is(err, applock.ErrCanceled), errors.Is(err, applock.ErrLockLost):
		return &Problem{http.StatusServiceUnavailable, "interrupted", "The request was interrupted."}
	default:
		return &Problem{status: http.StatusInternalServerError}
	}
}
