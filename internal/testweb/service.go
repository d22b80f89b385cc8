// Package testweb tests request middleware on real servers and databases. Its suite runs on
// net/http and on each adapter in contrib.
package testweb

import (
	"context"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/once/oncehttp"
)

// Middleware is net/http middleware.
type Middleware = func(http.Handler) http.Handler

// Service is a database with a table of effects, and a server in front of it.
type Service struct {
	// DB is the service's pool, and Rival stands for another replica's.
	DB, Rival *gorm.DB
	// Reported gets the errors of the middleware's OnError.
	Reported chan error

	t      *testing.T
	access Access
	server *httptest.Server
}

// New prepares d for a service whose repository gets the transaction from its handler.
func New(t *testing.T, d *testdb.Database, opts ...applock.Option) *Service {
	t.Helper()
	s := &Service{t: t, DB: d.Open(t), Rival: d.Open(t), Reported: make(chan error, 100), access: Accesses["Tx"]}
	locktest.Use(t, d, s.DB, opts...)
	locktest.Use(t, d, s.Rival)
	require.NoError(t, once.Migrate(s.Rival))
	require.NoError(t, s.Rival.Exec("CREATE TABLE effects (n int)").Error)
	return s
}

// Write is the service's repository. It adds one effect.
func (s *Service) Write(ctx context.Context, tx *gorm.DB) {
	assert.NoError(s.t, s.access.handle(ctx, s.DB, tx).Exec("INSERT INTO effects VALUES (1)").Error)
}

// Effects counts the effects that have been committed.
func (s *Service) Effects() (n int64) {
	require.NoError(s.t, s.Rival.Table("effects").Count(&n).Error)
	return n
}

// Lock returns applockhttp's middleware. By default it locks the path's account.
func (s *Service) Lock(c applockhttp.Config) Middleware {
	if c.Names == nil {
		c.Names = func(r *http.Request) []string { return []string{applock.Name("account", r.PathValue("id"))} }
	}
	c.OnError = s.report
	lock, err := applockhttp.New(s.DB, c)
	require.NoError(s.t, err)
	return lock
}

// Once returns oncehttp's middleware, with an optional key.
func (s *Service) Once() Middleware {
	idempotent, err := oncehttp.NewOptional(s.DB, oncehttp.Config{Scope: func(*http.Request) string { return "acme" }, OnError: s.report})
	require.NoError(s.t, err)
	return idempotent
}

func (s *Service) report(_ *http.Request, err error) { s.Reported <- err }

// Start serves handler until the test ends, and returns its URL.
func (s *Service) Start(handler http.Handler) string {
	s.server = httptest.NewUnstartedServer(handler)
	s.server.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.server.Start()
	// net/http would resend a request that has an Idempotency-Key if a reused connection closed.
	s.server.Client().Transport.(*http.Transport).DisableKeepAlives = true
	s.server.Client().Timeout = time.Minute
	s.t.Cleanup(s.server.Close)
	return s.server.URL
}

// Answer is what a client got.
type Answer struct {
	Status int
	Header http.Header
	Body   string
	Err    error
}

// Replayed reports whether the answer was a stored one.
func (a Answer) Replayed() bool { return a.Header.Get("Idempotent-Replayed") == "true" }

// Post sends a small body, and key unless it is empty.
func (s *Service) Post(path, key string) Answer { return s.Send(s.t.Context(), path, key, "body") }

// Send is Post with a context and a body.
func (s *Service) Send(ctx context.Context, path, key, body string) Answer {
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, s.server.URL+path, strings.NewReader(body))
	if err != nil {
		return Answer{Err: err}
	}
	if key != "" {
		r.Header.Set("Idempotency-Key", key)
	}
	response, err := s.server.Client().Do(r)
	if err != nil {
		return Answer{Err: err}
	}
	text, err := io.ReadAll(response.Body)
	return Answer{response.StatusCode, response.Header, string(text), errors.Join(err, response.Body.Close())}
}
