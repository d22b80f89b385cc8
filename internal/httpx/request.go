package httpx

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
)

// Call runs next with a copy of r that has ctx and, unless it is nil, body.
func Call(ctx context.Context, next http.Handler, w http.ResponseWriter, r *http.Request, body []byte) {
	inner := r.WithContext(ctx)
	if body != nil {
		inner.Body = io.NopCloser(bytes.NewReader(body))
		// A framework's context may still have r, and an inner Names that found no body there would lock nothing.
		defer func(spent io.ReadCloser) { r.Body = spent }(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
	}
	defer func() {
		// The server cleans up only after the request that it made.
		if inner.MultipartForm != nil && inner.MultipartForm != r.MultipartForm {
			_ = inner.MultipartForm.RemoveAll()
		}
	}()
	next.ServeHTTP(w, inner)
}

// ReadBody reads r's body, up to limit bytes. The result is not nil.
func ReadBody(w http.ResponseWriter, r *http.Request, limit int64) ([]byte, error) {
	if r.ContentLength > limit {
		return nil, BodyProblem(&http.MaxBytesError{Limit: limit})
	}
	if r.Body == nil {
		return []byte{}, nil
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	if err != nil {
		return nil, BodyProblem(err)
	}
	return body, nil
}

// BodyProblem is the answer to a failed read of a request's body.
func BodyProblem(err error) error {
	var over *http.MaxBytesError
	if errors.As(err, &over) {
		return Refuse(http.StatusRequestEntityTooLarge, "body-too-large", fmt.Sprintf("The request's body is over %d bytes.", over.Limit))
	}
	return Refuse(http.StatusBadRequest, "body-unreadable", "The request's body could not be read.")
}
