// Package applockhttp is net/http middleware that locks names taken from each request, so that,
// for example, one account has one request at a time across all replicas.
//
// The handler runs in a transaction that holds the locks, which it gets from [Tx]. A status below
// 400 commits; any other status, a panic, or a client that hangs up rolls back. The response is
// held back, and sent after the commit. A busy name is 503 with Retry-After.
//
// It stacks with oncehttp in either order, in one transaction. Under gin or echo, use it through
// applockgin.Wrap or applockecho.Wrap.
package applockhttp

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/httpx"
)

// Config sets up the middleware. Only Names is required.
type Config struct {
	// Names returns the names to lock, for any method. With none, the request passes through. An
	// invalid name is answered with 400, so return "" to refuse a request. Names may read the body,
	// and the handler then reads it again.
	//
	// Build each name with [applock.Name], from the row's key and not from the client's spelling
	// of it: "007" and "7" are different names.
	Names func(*http.Request) []string
	// Session takes session locks, one after another in byte order, each within the timeout. There
	// is no transaction and no buffer, so the handler can stream. If a lock is lost, the request's
	// context ends, and a response that has begun with a status below 400 is aborted.
	//
	// Inside other middleware's transaction, the names are locked in that transaction instead, as
	// they must last until its commit.
	Session bool
	// Options apply to the locks. A handler runs only once, so [applock.Retry] has no effect.
	Options []applock.Option
	// MaxRequestBytes limits a request's body, which is read into memory before the transaction
	// begins, so that a slow client holds no lock. With Session it limits only what Names reads.
	// A larger body is 413. The default is 1 MiB.
	MaxRequestBytes int64
	// MaxResponseBytes limits the headers and body that are held back. A larger response rolls back
	// and is 500. The default is 1 MiB.
	MaxResponseBytes int64
	// OnError gets the cause of each 5xx that the middleware itself sends, which the client is not
	// told, and each lost session lock. The default logs it with slog.
	OnError func(*http.Request, error)

	_ struct{}
}

const packageName = "applockhttp"

// New returns middleware that runs a handler under the locks that c names. db must have the applock
// plugin. Put authentication outside the middleware, or anybody can keep a name busy.
//
// The answer is 500 inside an [applock.Run] on the same database, which would commit after the response.
func New(db *gorm.DB, c Config) (func(http.Handler) http.Handler, error) {
	if err := httpx.Check(db, c.MaxRequestBytes, c.MaxResponseBytes); err != nil {
		return nil, err
	}
	if c.Names == nil {
		return nil, fmt.Errorf("%w: Config.Names is nil", applock.ErrInvalid)
	}
	c.Options = append(slices.Clone(c.Options), applock.Retry(0))
	c.MaxRequestBytes = cmp.Or(c.MaxRequestBytes, httpx.DefaultLimit)
	c.MaxResponseBytes = cmp.Or(c.MaxResponseBytes, httpx.DefaultLimit)
	m := &middleware{
		Middleware: httpx.Middleware{Package: packageName, DB: db, OnError: c.OnError},
		config:     c, dryRun: db.Session(&gorm.Session{DryRun: true}),
	}
	if err := m.check([]string{packageName}); err != nil {
		return nil, err
	}
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { m.serve(w, r, next) })
	}, nil
}

// Tx returns the transaction of r, or nil if it has none, as with Session or without names. The
// handler must do all its reads and writes through it, or through r's context under
// [applock.JoinContext]. It must not commit it or roll it back.
func Tx(r *http.Request) *gorm.DB { return httpx.Tx(r, packageName) }

// WriteError answers as the middleware does for an error of its own: with application/problem+json,
// 503 and Retry-After for a busy or lost lock, and 500 for an unknown error. It does not disclose
// err's text, which can name resources and their holders.
func WriteError(w http.ResponseWriter, err error) { httpx.WriteError(w, err) }

// Serve calls a handler that returns an error, inside middleware from this package or oncehttp. It
// is for adapters to frameworks, and returns next's error.
//
// An error rolls back, whatever next has written. A held-back response is then sent only if its
// status is 400 or more. Otherwise nothing is sent, and the caller must answer.
func Serve(w http.ResponseWriter, r *http.Request, middleware func(http.Handler) http.Handler, next func(http.ResponseWriter, *http.Request) error) error {
	return httpx.Serve(w, r, middleware, next)
}

type middleware struct {
	httpx.Middleware
	config Config
	dryRun *gorm.DB
}

// check returns the plugin's objection to names or to the options, and sends no statement.
func (m *middleware) check(names []string) error {
	err := applock.WithAppLocks(m.dryRun, names, func(*gorm.DB) error { return nil }, m.config.Options...)
	if err != nil || !m.config.Session {
		return err
	}
	return applock.WithSessionLock(m.dryRun, names[0], func(context.Context) error { return nil }, m.config.Options...)
}

func (m *middleware) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	names, err := m.namesOf(w, r)
	if err != nil {
		m.Fail(w, r, err)
		return
	}
	if len(names) == 0 {
		next.ServeHTTP(w, r)
		return
	}
	x, err := m.Exchange(w, r, m.config.MaxResponseBytes)
	if err != nil {
		m.Fail(w, r, err)
		return
	}
	if m.config.Session && !x.Joins() {
		m.serveInSession(w, r, next, names)
		return
	}
	// net/http also notices a client that hangs up only once the body has been read.
	body, err := httpx.ReadBody(w, r, m.config.MaxRequestBytes)
	if err != nil {
		m.Fail(w, r, err)
		return
	}
	x.Finish(applock.WithAppLocks(x.DB(), names, func(tx *gorm.DB) error {
		_, err := x.Run(tx, next, body, func(answer httpx.Response) bool { return answer.Status < http.StatusBadRequest })
		return err
	}, m.config.Options...))
}
