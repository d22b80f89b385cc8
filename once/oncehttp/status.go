package oncehttp

import (
	"encoding/json"
	"errors"
	"net/http"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
)

// refusal is an error whose text is fit for the client.
type refusal struct {
	status int
	detail string
}

func (r *refusal) Error() string { return r.detail }

// Status maps an error from applock or once to an HTTP status:
//
//   - 200 for nil;
//   - 422 for [once.ErrConflict];
//   - 503 where a retry may succeed: [applock.ErrTimeout], [applock.ErrDeadlock],
//     [applock.ErrCanceled], [applock.ErrLockLost] and [applock.ErrCommitUnknown];
//   - 500 for anything else.
//
// A busy lock is not 409, which clients take for a final answer.
func Status(err error) int { return explain(err).status }

// WriteError answers with err's [Status] as application/problem+json, and with Retry-After
// where a retry may succeed. It does not disclose err's text, which can name resources.
func WriteError(w http.ResponseWriter, err error) {
	problem := explain(err)
	w.Header().Del("Content-Length")
	w.Header().Set("Content-Type", "application/problem+json")
	if problem.status == http.StatusConflict || problem.status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	w.WriteHeader(problem.status)
	_ = json.NewEncoder(w).Encode(struct {
		Title  string `json:"title"`
		Status int    `json:"status"`
		Detail string `json:"detail,omitempty"`
	}{http.StatusText(problem.status), problem.status, problem.detail})
}

func explain(err error) *refusal {
	var r *refusal
	if errors.As(err, &r) {
		return r
	}
	switch {
	case err == nil:
		return &refusal{status: http.StatusOK}
	case errors.Is(err, once.ErrConflict):
		return &refusal{http.StatusUnprocessableEntity, "The idempotency key was already used for another request."}
	case errors.Is(err, applock.ErrCommitUnknown):
		return &refusal{http.StatusServiceUnavailable, "The request may or may not have taken effect."}
	case errors.Is(err, applock.ErrTimeout), errors.Is(err, applock.ErrDeadlock):
		return &refusal{http.StatusServiceUnavailable, "The resource is busy."}
	case errors.Is(err, applock.ErrCanceled), errors.Is(err, applock.ErrLockLost):
		return &refusal{http.StatusServiceUnavailable, "The request was interrupted."}
	default:
		return &refusal{status: http.StatusInternalServerError}
	}
}
