// Package applockgin runs gin handlers under request locks (applockhttp) and idempotency keys
// (oncehttp), and rolls back when a handler fails in any of gin's ways.
package applockgin

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
)

// Wrap adapts middleware from applockhttp or oncehttp. Config.Names and Config.Scope get the route's
// parameters from the request's PathValue, and the rest from [Context].
//
// The transaction rolls back if a later handler calls c.Error or c.Abort, or panics, and nothing is
// stored for the key. If the handler wrote a status of 400 or more, that answer is sent. Otherwise
// outer middleware can render the error, and the status is 500 unless it sets another.
func Wrap(middleware func(http.Handler) http.Handler) gin.HandlerFunc {
	var checked sync.Once
	return func(c *gin.Context) {
		outer, request := c.Writer, c.Request
		// Outer middleware must not get the buffer, or a context whose transaction has ended.
		defer func() { c.Writer, c.Request = outer, request }()
		c.Request = request.WithContext(context.WithValue(request.Context(), contextKey{}, c))
		for _, parameter := range c.Params {
			c.Request.SetPathValue(parameter.Key, parameter.Value)
		}

		called, status := false, 0
		err := applockhttp.Serve(outer, c.Request, middleware, func(w http.ResponseWriter, r *http.Request) (err error) {
			called, c.Request = true, r
			if w == http.ResponseWriter(outer) { // the request passes through
				c.Next()
				return nil
			}
			if Tx(c) != nil {
				checked.Do(func() { warnWithoutFallback(c) })
				defer c.Set(transactionKey, request.Context().Value(transactionKey))
				c.Set(transactionKey, r.Context().Value(transactionKey))
			}
			status, err = next(c, w)
			return err
		})
		switch {
		case !called: // a refusal or a replay
			c.Set(answeredKey, true)
			c.Abort()
		case err != nil && !outer.Written():
			outer.WriteHeader(status) // gin sends it only at the end
		}
	}
}

// transactionKey is where applock.JoinContext looks in a context. Services often pass c itself to
// their repositories, and that has none of the request's values.
const transactionKey = "applock:transaction"

// answeredKey marks an abort by Wrap itself, which is no failure.
const answeredKey = "applockgin.answered"

var errAborted = errors.New("applockgin: the handler aborted, so its transaction was rolled back")

// next runs the remaining handlers with w. If they fail, it returns the status for that.
func next(c *gin.Context, w http.ResponseWriter) (status int, err error) {
	inner, earlier := newWriter(c.Writer, w), len(c.Errors)
	inTransaction := Tx(c) != nil
	c.Writer = inner
	c.Next()
	switch {
	case len(c.Errors) > earlier:
		err = c.Errors.Last()
	case c.IsAborted() && !c.GetBool(answeredKey):
		err = errAborted
	case inTransaction || inner.Written():
		inner.WriteHeaderNow()
		return 0, nil
	default: // the answer can still change, as for a lost lock
		inner.ResponseWriter.WriteHeader(inner.status)
		return 0, nil
	}
	if !inTransaction || inner.status >= http.StatusBadRequest {
		return inner.status, err
	}
	if len(c.Errors) == earlier {
		_ = c.Error(err) // or nothing would explain the 500
	}
	return http.StatusInternalServerError, err
}

// warnWithoutFallback is for BindContext, whose key only the service knows.
func warnWithoutFallback(c *gin.Context) {
	if Tx(c).Callback().Create().Get("applock:join_context") != nil {
		return
	}
	// Run refuses a plugin that puts no transactions in contexts.
	err := applock.Run(context.Background(), Tx(c).Session(&gorm.Session{DryRun: true}), "applockgin", func(context.Context) error { return nil })
	if err == nil && c.Value(contextKey{}) == nil {
		slog.WarnContext(c.Request.Context(), "applockgin: a repository that is given the *gin.Context writes outside the transaction; "+
			"set the engine's ContextWithFallback, or always pass c.Request.Context()", "route", c.FullPath())
	}
}

type contextKey struct{}

// Context returns gin's context for a request inside [Wrap], or nil.
func Context(r *http.Request) *gin.Context {
	c, _ := r.Context().Value(contextKey{}).(*gin.Context)
	return c
}

// Tx returns the request's transaction, or nil if it has none.
//
// Under [applock.JoinContext] the transaction is also in c.Request.Context(), and in c itself. Under
// [applock.BindContext] it is in c only if the engine has ContextWithFallback; without that, [Wrap] logs one warning.
func Tx(c *gin.Context) *gorm.DB { return applockhttp.Tx(c.Request) }
