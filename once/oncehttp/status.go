package oncehttp

import (
	"net/http"

	"github.com/gorm-applock/applock/internal/httpx"
)

// Status maps an error from applock or once to an HTTP status:
//
//   - 200 for nil;
//   - 422 for once.ErrConflict;
//   - 503 where a retry may succeed: applock.ErrTimeout, applock.ErrDeadlock,
//     applock.ErrCanceled, applock.ErrLockLost and applock.ErrCommitUnknown;
//   - 500 for anything else.
//
// A busy lock is not 409, which clients take for a final answer.
func Status(err error) int { return httpx.Status(err) }

// WriteError answers with err's [Status] as application/problem+json, and with Retry-After
// where a retry may succeed. It does not disclose err's text, which can name resources.
func WriteError(w http.ResponseWriter, err error) { httpx.WriteError(w, err) }
