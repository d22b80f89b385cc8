package applockhttp

import (
	"bytes"
	"errors"
	"io"
	"net/http"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/httpx"
)

var errBadName = httpx.Refuse(http.StatusBadRequest, "name-invalid", "The request names an invalid resource, or too many.")

// namesOf returns the valid names of r, and leaves its body as it was.
func (m *middleware) namesOf(w http.ResponseWriter, r *http.Request) ([]string, error) {
	body := r.Body
	if body == nil {
		body = http.NoBody
	}
	seen := &recordedBody{body: http.MaxBytesReader(w, body, m.config.MaxRequestBytes)}
	r.Body = seen
	names := m.config.Names(r)
	r.Body = body
	if seen.read.Len() > 0 {
		r.Body = struct {
			io.Reader
			io.Closer
		}{io.MultiReader(&seen.read, body), body}
	}
	if seen.err != nil { // Names has not seen the whole request, so it may have missed a name
		return nil, httpx.BodyProblem(seen.err)
	}
	if len(names) == 0 {
		return nil, nil
	}
	err := m.check(names)
	if errors.Is(err, applock.ErrInvalid) || errors.Is(err, applock.ErrTooManyLocks) {
		return nil, errBadName
	}
	return names, err
}

// recordedBody keeps what is read from a body, and why a read failed.
type recordedBody struct {
	body io.Reader
	read bytes.Buffer
	err  error
}

func (b *recordedBody) Read(p []byte) (int, error) {
	n, err := b.body.Read(p)
	b.read.Write(p[:n])
	if err != nil && !errors.Is(err, io.EOF) {
		b.err = err
	}
	return n, err
}

// Close leaves the body open for the handler.
func (*recordedBody) Close() error { return nil }
