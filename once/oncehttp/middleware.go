// Package oncehttp is net/http middleware that runs a request once for each Idempotency-Key,
// and replays its response to every retry.
//
// The handler runs in a transaction, which it gets from [Tx]. Its response is held back,
// stored in that transaction, and sent after the commit. A panic, or an answer that means
// "try again", rolls back and stores nothing: that is 408, 421, 423, 425, 429, any 4xx with
// Retry-After, and any 5xx. Every other answer is final for its key.
package oncehttp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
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

const (
	defaultLimit = 1 << 20
	// peekLimit keeps a full pool from holding a duplicate until the first request ends.
	peekLimit = 2 * time.Second
)

// New returns middleware that runs a handler once for each Idempotency-Key. db must have the
// applock plugin. GET, HEAD, OPTIONS and TRACE requests pass through unchanged. A replay skips the
// handler, so put authentication outside the middleware.
func New(db *gorm.DB, config Config) (func(http.Handler) http.Handler, error) {
	if err := gormx.CheckOpen(db); err != nil {
		return nil, err
	}
	switch {
	case db.Plugins[applock.New().Name()] == nil:
		return nil, applock.ErrNotInstalled
	case config.Scope == nil:
		return nil, fmt.Errorf("%w: Config.Scope is nil; without it one client could replay another's response", applock.ErrInvalid)
	case config.MaxRequestBytes < 0 || config.MaxResponseBytes < 0:
		return nil, fmt.Errorf("%w: Config.MaxRequestBytes or MaxResponseBytes is negative", applock.ErrInvalid)
	}
	if gormx.InTransaction(db) {
		return nil, fmt.Errorf("%w: db is in a transaction, so responses would be sent before their commit", applock.ErrInvalid)
	}
	config.Table = cmp.Or(config.Table, once.DefaultTable)
	config.MaxRequestBytes = cmp.Or(config.MaxRequestBytes, defaultLimit)
	config.MaxResponseBytes = cmp.Or(config.MaxResponseBytes, defaultLimit)
	if config.OnError == nil {
		config.OnError = func(r *http.Request, err error) {
			slog.ErrorContext(r.Context(), "oncehttp: request failed", "method", r.Method, "path", r.URL.Path, "error", err)
		}
	}
	if _, err := config.Table.DDL(db.Name()); err != nil { // checks the name and the dialect
		return nil, err
	}
	m := &middleware{Config: config, db: db}
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { m.serve(w, r, next) })
	}, nil
}

type txKey struct{}

// Tx returns the transaction of r, or nil if the middleware did not begin one, as for a GET. The
// handler must do all its reads and writes through it, and must not commit it or roll it back.
func Tx(r *http.Request) *gorm.DB {
	tx, _ := r.Context().Value(txKey{}).(*gorm.DB)
	return tx
}

type middleware struct {
	Config
	db *gorm.DB
	// running holds the resources of this process's requests, on SQLite only.
	running sync.Map
}

var (
	errNotFinal = errors.New("oncehttp: the handler's answer is not final")
	errNested   = errors.New("oncehttp: the request passes through the middleware twice")
)

func (m *middleware) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		next.ServeHTTP(w, r)
		return
	}
	if Tx(r) != nil {
		// It would find its own key busy, and answer 409 to every retry.
		m.fail(w, r, errNested)
		return
	}
	op, body, err := m.identify(w, r)
	if err != nil {
		m.fail(w, r, err)
		return
	}

	rec, canonical := newRecorder(m.MaxResponseBytes), m.canonicalFingerprint(r, body)
	stored, replayed, err := m.run(r.Context(), op, func(tx *gorm.DB) (response, error) {
		inner := r.WithContext(context.WithValue(tx.Statement.Context, txKey{}, tx))
		inner.Body = io.NopCloser(bytes.NewReader(body))
		defer func() {
			// The server cleans up only after the request that it made.
			if inner.MultipartForm != nil && inner.MultipartForm != r.MultipartForm {
				_ = inner.MultipartForm.RemoveAll()
			}
		}()
		next.ServeHTTP(rec, inner)
		if err := rec.settle(); err != nil {
			return response{}, err
		}
		if !rec.response.final() {
			return response{}, errNotFinal
		}
		if !bytes.Equal(canonical, op.Request) {
			rec.response.Canonical = canonical
		}
		return rec.response, nil
	})
	if first, same := respelled(err, canonical); same {
		stored, replayed, err = first, true, nil
	}
	switch {
	case errors.Is(err, errNotFinal):
		rec.response.send(w, rec.cookies)
	case err != nil:
		m.fail(w, r, err)
	case replayed:
		w.Header().Set("Idempotent-Replayed", "true")
		stored.send(w, nil)
	default:
		stored.send(w, rec.cookies)
	}
}

// run is once.DoIn, but does not wait for a request with the same key.
func (m *middleware) run(ctx context.Context, op once.Op, handle func(*gorm.DB) (response, error)) (_ response, replayed bool, err error) {
	db := m.db.WithContext(ctx)
	if db.Name() == "sqlite" {
		// One lock stands for all keys, so a refusal would say nothing about this one.
		if _, busy := m.running.LoadOrStore(op.Resource, true); busy {
			return m.peek(ctx, op)
		}
		defer m.running.Delete(op.Resource)
		return once.DoIn(db, m.Table, op, handle, applock.Retry(0))
	}
	stored, replayed, err := once.DoIn(db, m.Table, op, handle, applock.Retry(0), applock.Timeout(0))
	if errors.Is(err, applock.ErrTimeout) {
		return m.peek(ctx, op)
	}
	return stored, replayed, err
}

// peek answers a request whose key is busy. The holder may be only another replay.
func (m *middleware) peek(ctx context.Context, op once.Op) (_ response, replayed bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, peekLimit)
	defer cancel()
	stored, found, err := once.Peek[response](m.db.WithContext(ctx), m.Table, op)
	switch {
	case err != nil && ctx.Err() != nil:
		err = fmt.Errorf("%w: the Idempotency-Key is busy and its record could not be read in time: %w", applock.ErrTimeout, err)
	case err == nil && !found:
		err = &refusal{http.StatusConflict, "A request with this Idempotency-Key is still running."}
	}
	return stored, found, err
}

func (m *middleware) fail(w http.ResponseWriter, r *http.Request, err error) {
	if Status(err) >= http.StatusInternalServerError {
		m.OnError(r, err)
	}
	WriteError(w, err)
}
