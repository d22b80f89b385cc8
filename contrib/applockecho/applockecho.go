// Package applockecho runs echo v4 handlers under request locks (applockhttp) and idempotency keys
// (oncehttp), and rolls back when a handler returns an error.
package applockecho

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net/http"
	"runtime/debug"

	"github.com/labstack/echo/v4"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/applockhttp"
)

// Wrap adapts middleware from applockhttp or oncehttp. Use it in place of echo.WrapMiddleware, which
// hides the handler's error from the transaction. Config.Names and Config.Scope get the route's
// parameters from the request's PathValue, and the rest from [Context].
//
// The transaction rolls back if the handler returns an error, calls c.Error or panics, and nothing
// is stored for the key. If the handler wrote a status of 400 or more, that answer is sent. Otherwise outer
// middleware or the HTTPErrorHandler renders the error.
func Wrap(middleware func(http.Handler) http.Handler) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			outer, request := c.Response(), c.Request()
			// Outer middleware must not get the buffer, or a context whose transaction has ended.
			defer c.SetResponse(outer)
			defer c.SetRequest(request)
			c.SetRequest(request.WithContext(context.WithValue(request.Context(), contextKey{}, c)))
			for _, name := range c.ParamNames() {
				c.Request().SetPathValue(name, c.Param(name))
			}
			return applockhttp.Serve(outer, c.Request(), middleware, func(w http.ResponseWriter, r *http.Request) error {
				c.SetRequest(r)
				if w == http.ResponseWriter(outer) { // the request passes through
					return next(c)
				}
				inner := echo.NewResponse(w, c.Echo())
				inner.Status = outer.Status
				c.SetResponse(inner)
				rendered := false
				inner.Before(func() { rendered = inError() })
				err := next(c)
				if err == nil && rendered && Tx(c) != nil {
					return errRendered
				} else if err == nil && !inner.Committed && Tx(c) != nil {
					inner.WriteHeader(cmp.Or(inner.Status, http.StatusOK))
				}
				return err
			})
		}
	}
}

var errRendered = errors.New("applockecho: the answer came from c.Error, so the transaction was rolled back")

// inError reports whether the caller runs under c.Error. Echo's Logger calls that and returns nil.
// Only the stack shows it, as a wrapper around c would break assertions to a service's own context type.
func inError() bool {
	return bytes.Contains(debug.Stack(), []byte("labstack/echo/v4.(*context).Error("))
}

type contextKey struct{}

// Context returns echo's context for a request inside [Wrap], or nil.
func Context(r *http.Request) echo.Context {
	c, _ := r.Context().Value(contextKey{}).(echo.Context)
	return c
}

// Tx returns the request's transaction, or nil if it has none. Under applock.JoinContext it is also
// in c.Request().Context().
func Tx(c echo.Context) *gorm.DB { return applockhttp.Tx(c.Request()) }
