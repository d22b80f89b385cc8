package applockhttp

import (
	"bufio"
	"context"
	"errors"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/httpx"
)

func (m *middleware) serveInSession(w http.ResponseWriter, r *http.Request, next http.Handler, names []string) {
	stream, ran := &streamWriter{ResponseWriter: w}, false
	err := m.holding(r.Context(), slices.Compact(slices.Sorted(slices.Values(names))), func(ctx context.Context) {
		ran = true
		httpx.Call(ctx, next, stream, r, nil)
	})
	switch {
	case err == nil || ran && !errors.Is(err, applock.ErrLockLost):
	case stream.status == 0:
		m.Fail(w, r, err)
	default:
		m.Report(r, err)
		if stream.status >= http.StatusOK && stream.status < http.StatusBadRequest {
			// The client must not take the response for complete, even if outer middleware recovers.
			_ = http.NewResponseController(w).SetWriteDeadline(time.Unix(1, 0))
			panic(http.ErrAbortHandler)
		}
	}
}

// holding calls fn under the session locks on names.
func (m *middleware) holding(ctx context.Context, names []string, fn func(context.Context)) error {
	if len(names) == 0 {
		fn(ctx)
		return nil
	}
	return applock.WithSessionLock(m.DB.WithContext(ctx), names[0], func(ctx context.Context) error {
		return m.holding(ctx, names[1:], fn)
	}, m.config.Options...)
}

// streamWriter notes the status with which a response has begun.
type streamWriter struct {
	http.ResponseWriter
	status int
}

func (w *streamWriter) begin(status int) {
	if w.status == 0 && (status >= http.StatusOK || status == http.StatusSwitchingProtocols) {
		w.status = status
	}
}

func (w *streamWriter) WriteHeader(status int) {
	w.begin(status)
	w.ResponseWriter.WriteHeader(status)
}

func (w *streamWriter) Write(p []byte) (int, error) {
	w.begin(http.StatusOK)
	return w.ResponseWriter.Write(p)
}

func (w *streamWriter) Flush() { _ = w.FlushError() }

func (w *streamWriter) FlushError() error {
	w.begin(http.StatusOK)
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *streamWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		w.begin(http.StatusSwitchingProtocols)
	}
	return conn, buffered, err
}

func (w *streamWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
