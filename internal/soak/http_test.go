package soak_test

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"

	"github.com/gorm-applock/applock/applockhttp"
)

// serveHTTP sends one request through the middleware. A transaction's outcome is the status alone,
// as it is for a client.
func (j *job) serveHTTP(names []string, session bool, handle func(*http.Request) error) error {
	var handlerErr, middlewareErr error
	locked, err := applockhttp.New(j.worker.db, applockhttp.Config{
		Names:   func(*http.Request) []string { return names },
		Session: session,
		OnError: func(_ *http.Request, err error) { middlewareErr = err },
	})
	if err != nil {
		return err
	}
	response := httptest.NewRecorder()
	locked(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if handlerErr = handle(r); handlerErr != nil {
			w.WriteHeader(http.StatusUnprocessableEntity)
		} else if !session { // there the middleware would abort the response by a panic after a loss
			w.WriteHeader(http.StatusNoContent)
		}
	})).ServeHTTP(response, httptest.NewRequestWithContext(j.db.Statement.Context, http.MethodPost, "/", nil))
	if response.Code < http.StatusBadRequest {
		return nil
	}
	return cmp.Or(errors.Join(handlerErr, middlewareErr), fmt.Errorf("status %d", response.Code))
}
