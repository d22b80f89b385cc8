package httpx

import (
	"fmt"
	"log/slog"
	"net/http"
	"sync"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
)

// DefaultLimit is the default size limit of a request's body, and of a response.
const DefaultLimit = 1 << 20

// Middleware is the common part of one instance of either middleware.
type Middleware struct {
	// Package is the public package's name.
	Package string
	DB      *gorm.DB
	// OnError may be nil.
	OnError func(*http.Request, error)

	warned sync.Once
}

// Check refuses a database or size limits that a middleware cannot work with.
func Check(db *gorm.DB, maxRequestBytes, maxResponseBytes int64) error {
	if err := gormx.CheckOpen(db); err != nil {
		return err
	}
	switch {
	case db.Plugins[applock.New().Name()] == nil:
		return applock.ErrNotInstalled
	case gormx.InTransaction(db):
		return fmt.Errorf("%w: db is in a transaction, so responses would be sent before their commit", applock.ErrInvalid)
	case maxRequestBytes < 0 || maxResponseBytes < 0:
		return fmt.Errorf("%w: Config.MaxRequestBytes or MaxResponseBytes is negative", applock.ErrInvalid)
	}
	return nil
}

// Fail answers with err, and reports it if it is the server's fault.
func (m *Middleware) Fail(w http.ResponseWriter, r *http.Request, err error) {
	if Status(err) >= http.StatusInternalServerError {
		m.Report(r, err)
	}
	WriteError(w, err)
}

// Report tells the operator of err.
func (m *Middleware) Report(r *http.Request, err error) {
	if m.OnError != nil {
		m.OnError(r, err)
		return
	}
	slog.ErrorContext(r.Context(), m.Package+": request failed", "method", r.Method, "path", r.URL.Path, "error", err)
}

// warnOfSilence is for a handler that wrote nothing. net/http takes that for 200, but it is also
// how a failure looks through a framework's general adapter.
func (m *Middleware) warnOfSilence(r *http.Request) {
	m.warned.Do(func() {
		slog.WarnContext(r.Context(), m.Package+": the handler wrote nothing to the middleware's ResponseWriter, so a failure can be committed; "+
			"under echo use applockecho.Wrap, under gin applockgin.Wrap, and otherwise call WriteHeader", "method", r.Method, "path", r.URL.Path)
	})
}
