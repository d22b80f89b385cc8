// Package oncehttp is net/http middleware that runs a request once for each Idempotency-Key,
// and replays its response to every retry.
//
// The handler runs in a transaction, which it gets from [Tx]. Its response is held back,
// stored in that transaction, and sent after the commit. A panic, or an answer that means
// "try again", rolls back and stores nothing: that is 408, 421, 423, 425, 429, any 4xx with
// Retry-After, and any 5xx. Every other answer is final for its key.
//
// Each response is a record of package once. Its resource is "!idempotency:scope:key", with both
// parts query-escaped, and its request is a hash of the bytes as sent. The result is a JSON object
// with "status", "header" and "body"; header values and the body are Base64. "added" names the
// headers whose values follow those of outer middleware, and "canonical" is the hash of the
// normalised request, if that differs.
//
// Under gin or echo, use it through applockgin.Wrap or applockecho.Wrap.
//
// # What counts as a retry
//
// A key is 1 to 255 printable ASCII characters; abc, "abc" and "abc";v=1 are one key. A retry has
// the same key, method, path, query and body, but may spell them differently:
//
//   - A path may differ in percent-encoding, but %2F is not a slash.
//   - A query or form may differ in escapes and in the order of names, but not in the order of one
//     name's values.
//   - JSON of up to 64 levels may differ in white space, escapes and the order of members, but 1.0
//     is not 1.
//   - A multipart body may differ in boundary, quoting and the order of fields, but not in file
//     names, part headers or file content.
//   - A gzip body is compared unpacked, if that fits in MaxRequestBytes.
//   - Any other body, or one that does not parse, must match in every byte.
//
// # Limits
//
// A response cannot stream, hijack the connection or have trailers. Put compression outside the
// middleware. Locks that the handler takes join the request's transaction, so [applock.Retry] does
// not apply to them. On MySQL a busy key's record is read at the connection's isolation level, so
// do not use READ UNCOMMITTED. On SQLite, a duplicate from another process waits, and gets the
// replay.
//
// A response that v0.1.0 stored replays for the same bytes, but not for a new multipart boundary.
// That includes a 429, which that version committed.
package oncehttp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"net/http"
	"sync"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/engine/dialect"
	"github.com/gorm-applock/applock/internal/httpx"
	"github.com/gorm-applock/applock/once"
)

// Config sets up the middleware. Only Scope is required.
type Config struct {
	// Scope returns the authenticated tenant or user, in up to 1,024 bytes. Each scope has its own
	// keys. It is stored as text, so do not use a token. An empty scope is answered with 403.
	Scope func(*http.Request) string
	// Table holds the responses, and must have been migrated. The default is [once.DefaultTable].
	Table once.Table
	// MaxRequestBytes limits a request's body, which is read into memory before the
	// transaction begins. A larger one is 413. The default is 1 MiB.
	MaxRequestBytes int64
	// MaxResponseBytes limits a response's headers and body together. A larger one rolls
	// back and is 500. The default is 1 MiB.
	MaxResponseBytes int64
	// OnError gets the cause of each 5xx that the middleware itself sends, which the client
	// is not told. The default logs it with slog.
	OnError func(*http.Request, error)
}

const packageName = "oncehttp"

// peekLimit keeps a full pool from holding a duplicate until the first request ends.
const peekLimit = 2 * time.Second

// New returns middleware that runs a handler once for each Idempotency-Key. db must have the
// applock plugin. GET, HEAD, OPTIONS and TRACE requests pass through unchanged. A replay skips the
// handler, so put authentication outside the middleware.
//
// The answer is 500 if Scope or outer middleware has used up the body, as FormValue does, if a
// request passes through the middleware twice, or inside an [applock.Run] on the same database, which
// would commit after the response.
func New(db *gorm.DB, config Config) (func(http.Handler) http.Handler, error) {
	return newMiddleware(db, config, false)
}

// NewOptional is [New] for an API whose existing clients send no Idempotency-Key. Such a request
// also runs in a transaction, which commits or rolls back by the same rules, but nothing is stored.
// It needs no Scope, and the size limits do not apply to it.
func NewOptional(db *gorm.DB, config Config) (func(http.Handler) http.Handler, error) {
	return newMiddleware(db, config, true)
}

func newMiddleware(db *gorm.DB, config Config, optional bool) (func(http.Handler) http.Handler, error) {
	if err := httpx.Check(db, config.MaxRequestBytes, config.MaxResponseBytes); err != nil {
		return nil, err
	}
	if config.Scope == nil {
		return nil, fmt.Errorf("%w: Config.Scope is nil; without it one client could replay another's response", applock.ErrInvalid)
	}
	config.Table = cmp.Or(config.Table, once.DefaultTable)
	config.MaxRequestBytes = cmp.Or(config.MaxRequestBytes, httpx.DefaultLimit)
	config.MaxResponseBytes = cmp.Or(config.MaxResponseBytes, httpx.DefaultLimit)
	if _, err := config.Table.DDL(db.Name()); err != nil { // checks the name and the dialect
		return nil, err
	}
	e, err := dialect.New(db)
	if err != nil {
		return nil, err
	}
	m := &middleware{
		Middleware: httpx.Middleware{Package: packageName, DB: db, OnError: config.OnError},
		config:     config, optional: optional, oneLock: e.Traits().OneLock,
	}
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { m.serve(w, r, next) })
	}, nil
}

// Tx returns the transaction of r, or nil if it has none, as for a GET. The handler must do all its
// reads and writes through it, or through r's context under [applock.JoinContext]. It must not
// commit it or roll it back.
func Tx(r *http.Request) *gorm.DB { return httpx.Tx(r, packageName) }

type middleware struct {
	httpx.Middleware
	config            Config
	optional, oneLock bool
	// running holds the resources of this process's requests, if oneLock is set.
	running sync.Map
}

var (
	errNested  = errors.New("oncehttp: the request passes through the middleware twice")
	errRunning = httpx.Refuse(http.StatusConflict, "key-in-use", "A request with this Idempotency-Key is still running.")
)

func (m *middleware) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		next.ServeHTTP(w, r)
		return
	}
	switch {
	case httpx.Inside(r, packageName):
		// It would find its own key busy, and answer 409 to every retry.
		m.Fail(w, r, errNested)
	case m.optional && len(r.Header.Values(keyHeader)) == 0:
		m.serveWithoutKey(w, r, next)
	default:
		m.serveOnce(w, r, next)
	}
}

// serveWithoutKey gives the handler the transaction that it expects, under a name that is never busy.
func (m *middleware) serveWithoutKey(w http.ResponseWriter, r *http.Request, next http.Handler) {
	x, err := m.Exchange(w, r, math.MaxInt64)
	if err != nil {
		m.Fail(w, r, err)
		return
	}
	run := func(tx *gorm.DB) error {
		_, err := x.Run(tx, next, nil, isFinal)
		return err
	}
	if x.Joins() {
		x.Finish(x.DB().Transaction(run))
		return
	}
	x.Finish(applock.WithAppLock(x.DB(), resourcePrefix+rand.Text(), run, applock.Retry(0)))
}

func (m *middleware) serveOnce(w http.ResponseWriter, r *http.Request, next http.Handler) {
	op, body, err := m.identify(w, r)
	if err != nil {
		m.Fail(w, r, err)
		return
	}
	x, err := m.Exchange(w, r, m.config.MaxResponseBytes)
	if err != nil {
		m.Fail(w, r, err)
		return
	}
	canonical := m.canonicalFingerprint(r, body)
	stored, replayed, err := m.run(x, op, func(tx *gorm.DB) (response, error) {
		answer, err := x.Run(tx, next, body, isFinal)
		stored := response{Response: withoutCookies(answer)}
		if !bytes.Equal(canonical, op.Request) {
			stored.Canonical = canonical
		}
		return stored, err
	})
	if first, same := respelled(err, canonical); same {
		stored, replayed = first, true
	}
	if !replayed {
		x.Finish(err)
		return
	}
	w.Header().Set("Idempotent-Replayed", "true")
	stored.Send(w)
}

// run is once.DoIn, but does not wait for a request with the same key.
func (m *middleware) run(x *httpx.Exchange, op once.Op, handle func(*gorm.DB) (response, error)) (stored response, replayed bool, err error) {
	db := x.DB()
	if x.Joins() {
		// A try may come out of lock order, as it never waits.
		ran, err := applock.TryWithAppLock(db, op.Resource, func(tx *gorm.DB) (err error) {
			stored, replayed, err = once.DoIn(tx, m.config.Table, op, handle)
			return err
		})
		if !ran && err == nil { // a look at the record would need a second connection
			err = errRunning
		}
		return stored, replayed && err == nil, err
	}
	if m.oneLock {
		// A refusal would say nothing about this key.
		if _, busy := m.running.LoadOrStore(op.Resource, true); busy {
			return m.peek(db, op)
		}
		defer m.running.Delete(op.Resource)
		return once.DoIn(db, m.config.Table, op, handle, applock.Retry(0))
	}
	stored, replayed, err = once.DoIn(db, m.config.Table, op, handle, applock.Retry(0), applock.Timeout(0))
	if errors.Is(err, applock.ErrTimeout) {
		return m.peek(db, op)
	}
	return stored, replayed, err
}

// peek answers a request whose key is busy. The holder may be only another replay.
func (m *middleware) peek(db *gorm.DB, op once.Op) (_ response, replayed bool, err error) {
	ctx, cancel := context.WithTimeout(db.Statement.Context, peekLimit)
	defer cancel()
	stored, found, err := once.Peek[response](db.WithContext(ctx), m.config.Table, op)
	switch {
	case err != nil && ctx.Err() != nil:
		err = fmt.Errorf("%w: the Idempotency-Key is busy and its record could not be read in time: %w", applock.ErrTimeout, err)
	case err == nil && !found:
		err = errRunning
	}
	return stored, found, err
}
