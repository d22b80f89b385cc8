package oncehttp_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/once/oncehttp"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

var servers = []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer}

// service is a real HTTP server. Its handler writes one row, and then calls handle.
type service struct {
	*httptest.Server
	t        *testing.T
	db       *gorm.DB
	reported chan error
}

func serve(t *testing.T, d *testdb.Database, handle http.HandlerFunc, opts ...applock.Option) *service {
	t.Helper()
	s := &service{t: t, db: d.Open(t), reported: make(chan error, 10)}
	locktest.Use(t, d, s.db, opts...)
	require.NoError(t, once.Migrate(s.db))
	if s.db.Exec("DELETE FROM effects").Error != nil {
		require.NoError(t, s.db.Exec("CREATE TABLE effects (n int)").Error)
	}
	idempotent, err := oncehttp.New(s.db, oncehttp.Config{
		Scope:            func(r *http.Request) string { return r.Header.Get("Tenant") },
		MaxRequestBytes:  1000,
		MaxResponseBytes: 200,
		OnError:          func(_ *http.Request, err error) { s.reported <- err },
	})
	require.NoError(t, err)
	inner := idempotent(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if tx := oncehttp.Tx(r); tx != nil {
			assert.NoError(t, tx.Exec("INSERT INTO effects VALUES (1)").Error)
		}
		handle(w, r)
	}))
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Request-Id", rand.Text())
		w.Header().Set("Vary", "Origin")
		inner.ServeHTTP(w, r)
	}))
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Start()
	// net/http would resend a request that has an Idempotency-Key if a reused connection closed.
	s.Client().Transport.(*http.Transport).DisableKeepAlives = true
	s.Client().Timeout = 20 * time.Second
	t.Cleanup(s.Close)
	return s
}

type answer struct {
	status int
	header http.Header
	body   string
	err    error
}

// send takes a line such as "POST /pay", and headers as names and values.
func (s *service) send(line string, body io.Reader, headers ...string) answer {
	method, path, _ := strings.Cut(line, " ")
	r, err := http.NewRequestWithContext(s.t.Context(), method, s.URL+path, body)
	if err != nil {
		return answer{err: err}
	}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Add(headers[i], headers[i+1])
	}
	resp, err := s.Client().Do(r)
	if err != nil {
		return answer{err: err}
	}
	text, err := io.ReadAll(resp.Body)
	return answer{resp.StatusCode, resp.Header, string(text), errors.Join(err, resp.Body.Close())}
}

func (s *service) post(key string, headers ...string) answer {
	return s.send("POST /pay", strings.NewReader("body"), append(headers, "Tenant", "acme", "Idempotency-Key", key)...)
}

func (s *service) postAsync(key string, headers ...string) <-chan answer {
	done := make(chan answer, 1)
	go func() { done <- s.post(key, headers...) }()
	return done
}

func (s *service) effects() (n int64) {
	require.NoError(s.t, s.db.Table("effects").Count(&n).Error)
	return n
}

func (a answer) require(t *testing.T, status int, replayed bool) answer {
	t.Helper()
	require.NoError(t, a.err)
	require.Equal(t, status, a.status, a.body)
	require.Equal(t, replayed, a.header.Get("Idempotent-Replayed") == "true")
	return a
}

func (a answer) requireProblem(t *testing.T, status int) {
	t.Helper()
	a.require(t, status, false)
	require.Equal(t, "application/problem+json", a.header.Get("Content-Type"))
	require.Equal(t, status == 409 || status == 503, a.header.Get("Retry-After") != "")
	var problem struct {
		Title  string
		Status int
	}
	require.NoError(t, json.Unmarshal([]byte(a.body), &problem))
	require.Equal(t, status, problem.Status)
	require.Equal(t, http.StatusText(status), problem.Title)
}

func unique(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, rand.Text()) }

func TestReplay(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := serve(t, d, func(w http.ResponseWriter, r *http.Request) {
			w.Header()["X-Values"] = []string{"a", "\xe9"}
			w.Header().Set("Vary", "Accept")
			w.Header()["set-cookie"] = []string{"session=secret"}
			w.WriteHeader(http.StatusEarlyHints)
			w.WriteHeader(http.StatusCreated)
			w.Header().Set("X-Late", "ignored")
			_, _ = io.Copy(w, io.MultiReader(r.Body, strings.NewReader("\x00\xff")))
		})
		first, again := s.post(`a"b\`).require(t, 201, false), s.post(`"a\"b\\"`).require(t, 201, true)
		for _, a := range []answer{first, again} {
			require.Equal(t, "body\x00\xff", a.body)
			require.Equal(t, []string{"a", "\xe9"}, a.header["X-Values"])
			require.Equal(t, []string{"Origin", "Accept"}, a.header["Vary"])
			require.NotContains(t, a.header, "X-Late")
		}
		require.Equal(t, "session=secret", first.header.Get("Set-Cookie"))
		require.NotContains(t, again.header, "Set-Cookie")
		require.NotEqual(t, first.header.Get("Request-Id"), again.header.Get("Request-Id"))

		for _, other := range [][2]string{{"PUT /pay", "body"}, {"POST /refund", "body"}, {"POST /pay?twice", "body"}, {"POST /pay", "Body"}, {"POST /payb", "ody"}} {
			s.send(other[0], strings.NewReader(other[1]), "Tenant", "acme", "Idempotency-Key", `a"b\`).requireProblem(t, 422)
		}
		require.EqualValues(t, 1, s.effects())
	})
}

func TestScopesAndKeysDoNotCollide(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := serve(t, d, unique)
		longest := [2]string{strings.Repeat("\xff", 1024), strings.Repeat("%", 255)}
		for _, pair := range [][2]string{{"a", "b:c"}, {"a:b", "c"}, {"a%3Ab", "c"}, {"a", "c"}, {"A", "c"}, {"a", "C"}, {"a", `"c "`}, {"á", "c"}, {"a\u0301", "c"}, longest} {
			first := s.send("POST /", nil, "Tenant", pair[0], "Idempotency-Key", pair[1]).require(t, 200, false)
			require.Equal(t, first.body, s.send("POST /", nil, "Tenant", pair[0], "Idempotency-Key", pair[1]).require(t, 200, true).body)
		}
	})
}

func TestBadRequestsNeverReachTheHandler(t *testing.T) {
	s := serve(t, testdb.New(t, testdb.SQLite), unique)
	for _, key := range []string{"", `""`, `"open`, `"a"b`, `"a\b"`, `"a\`, "é", "a\tb", strings.Repeat("k", 256)} {
		s.post(key).requireProblem(t, 400)
	}
	s.post("one", "Idempotency-Key", "two").requireProblem(t, 400)
	s.send("POST /", nil, "Tenant", "acme").requireProblem(t, 400)
	s.send("POST /", nil, "Idempotency-Key", "k").requireProblem(t, 403)
	s.post("k", "Tenant", strings.Repeat("t", 1025)).requireProblem(t, 500)
	require.ErrorContains(t, <-s.reported, "1025 bytes")

	sized := func(n int) io.Reader { return strings.NewReader(strings.Repeat("x", n)) }
	for _, body := range []io.Reader{sized(1001), io.MultiReader(sized(1001))} { // the second is chunked
		s.send("POST /", body, "Tenant", "acme", "Idempotency-Key", "k").requireProblem(t, 413)
	}
	s.send("GET /", nil).require(t, 200, false)
	require.Zero(t, s.effects())
	s.send("POST /", sized(1000), "Tenant", "acme", "Idempotency-Key", "k").require(t, 200, false)
}

func TestOnlyFinalAnswersAreStored(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := serve(t, d, func(w http.ResponseWriter, r *http.Request) {
			switch how := r.Header.Get("How"); how {
			case "panic":
				unique(w, r)
				panic("boom")
			case "big body":
				_, _ = w.Write(make([]byte, 201))
			case "big header":
				w.Header().Set("X-Big", strings.Repeat("x", 201))
			case "busy":
				oncehttp.WriteError(w, applock.ErrTimeout)
			default:
				status, _ := strconv.Atoi(how)
				http.Error(w, "from the handler", status)
			}
		}, applock.Retry(3))
		require.Equal(t, "from the handler\n", s.post("k", "How", "502").require(t, 502, false).body)
		require.ErrorIs(t, s.post("k", "How", "panic").err, io.EOF)
		require.ErrorIs(t, s.post("k", "How", "42").err, io.EOF)
		s.post("k", "How", "busy").requireProblem(t, 503)
		for _, how := range []string{"big body", "big header"} {
			s.post("k", "How", how).requireProblem(t, 500)
			require.ErrorContains(t, <-s.reported, "MaxResponseBytes")
		}
		require.Zero(t, s.effects())

		s.post("k", "How", "402").require(t, 402, false)
		s.post("k", "How", "200").require(t, 402, true)
		require.EqualValues(t, 1, s.effects())
	})
}

func TestRunningKeyIs409(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		running, release := make(chan struct{}), make(chan struct{})
		handle := func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Slow") != "" {
				close(running)
				select {
				case <-release:
				case <-r.Context().Done():
				}
			}
			unique(w, r)
		}
		// A duplicate that waited for the lock would wait for ever.
		s, replica := serve(t, d, handle, applock.Timeout(applock.Forever)), serve(t, d, handle, applock.Timeout(applock.Forever))
		slow := s.postAsync("k", "Slow", "yes")
		<-running
		s.post("k").requireProblem(t, 409)
		other := s.postAsync("other")
		if d.Engine != testdb.SQLite {
			replica.post("k").requireProblem(t, 409)
			(<-other).require(t, 200, false)
			other = replica.postAsync("third")
		}
		close(release)
		(<-other).require(t, 200, false)
		require.Equal(t, (<-slow).require(t, 200, false).body, replica.post("k").require(t, 200, true).body)
	})
}

func TestDuplicateGivesUpOnAFullPool(t *testing.T) {
	t.Parallel()
	running, release := make(chan struct{}), make(chan struct{})
	s := serve(t, testdb.New(t, testdb.SQLite), func(http.ResponseWriter, *http.Request) {
		close(running)
		<-release
	})
	defer close(release)
	pool, err := s.db.DB()
	require.NoError(t, err)
	pool.SetMaxOpenConns(1)
	s.postAsync("k")
	<-running
	s.post("k").requireProblem(t, 503)
}

func TestFinishedKeyIsNever409(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := serve(t, d, unique)
		first := s.post("k").require(t, 200, false)
		// The test holds the key's lock, as another replay would.
		require.NoError(t, applock.WithAppLock(s.db, "!idempotency:acme:k", func(*gorm.DB) error {
			require.Equal(t, first.body, s.post("k").require(t, 200, true).body)
			s.send("PUT /", nil, "Tenant", "acme", "Idempotency-Key", "k").requireProblem(t, 422)
			return nil
		}))
	}, servers...)
}

func TestBusySQLiteIs503(t *testing.T) {
	s := serve(t, testdb.New(t, testdb.SQLite), unique, applock.Timeout(10*time.Millisecond))
	require.NoError(t, applock.WithAppLock(s.db, "unrelated", func(*gorm.DB) error {
		s.post("k").requireProblem(t, 503)
		return nil
	}))
	require.ErrorIs(t, <-s.reported, applock.ErrTimeout)
}

func TestHandlerLocksInOrder(t *testing.T) {
	s := serve(t, testdb.New(t, testdb.SQLite), func(w http.ResponseWriter, r *http.Request) {
		oncehttp.WriteError(w, applock.Acquire(oncehttp.Tx(r), []string{"0:account"}))
	}, applock.StrictOrder())
	s.post("k").require(t, 200, false)
}

func TestResponseWaitsForTheCommit(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		proxied, proxy := d.Proxied(t)
		s := serve(t, proxied, func(w http.ResponseWriter, r *http.Request) {
			unique(w, r)
			assert.ErrorIs(t, http.NewResponseController(w).Flush(), http.ErrNotSupported)
		})
		cut := proxy.CutAtCommit(true)
		s.post("k").requireProblem(t, 503)
		<-cut
		require.ErrorIs(t, <-s.reported, applock.ErrCommitUnknown)
		s.post("k").require(t, 200, true)
		require.EqualValues(t, 1, s.effects())
	}, servers...)
}

// direct returns the middleware for requests that need no server, and the errors that it reports.
func direct(t *testing.T, d *testdb.Database) (idempotent func(http.Handler) http.Handler, reported *[]error) {
	t.Helper()
	db, reported := d.Open(t), new([]error)
	require.NoError(t, db.Use(applock.New()))
	require.NoError(t, once.Migrate(db))
	idempotent, err := oncehttp.New(db, oncehttp.Config{
		Scope:   func(*http.Request) string { return "acme" },
		OnError: func(_ *http.Request, err error) { *reported = append(*reported, err) },
	})
	require.NoError(t, err)
	return idempotent, reported
}

func call(ctx context.Context, handler http.Handler, form io.Reader) answer {
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, "/pay", form)
	r.Header.Set("Idempotency-Key", "k")
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	handler.ServeHTTP(w, r)
	return answer{status: w.Code, header: w.Header(), body: w.Body.String()}
}

func TestContextEndingInTheHandlerIs503(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		idempotent, _ := direct(t, d)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		call(ctx, idempotent(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { cancel() })), nil).requireProblem(t, 503)
		call(t.Context(), idempotent(http.HandlerFunc(unique)), nil).require(t, 200, false)
	})
}

func TestNestedMiddlewareDoesNotUseUpTheKey(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		idempotent, reported := direct(t, d)
		handler := idempotent(http.HandlerFunc(unique))
		call(t.Context(), idempotent(handler), nil).requireProblem(t, 500)
		require.ErrorContains(t, errors.Join(*reported...), "twice")
		call(t.Context(), handler, nil).require(t, 200, false)
	})
}

func TestBodyThatWasAlreadyReadIsRefused(t *testing.T) {
	idempotent, reported := direct(t, testdb.New(t, testdb.SQLite))
	handler := idempotent(http.HandlerFunc(unique))
	after := func(read func(*http.Request)) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			read(r)
			handler.ServeHTTP(w, r)
		})
	}
	parsed := after(func(r *http.Request) { _ = r.PostFormValue("csrf") })
	drained := after(func(r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
	call(t.Context(), drained, strings.NewReader("cents=1")).requireProblem(t, 500)
	call(t.Context(), parsed, io.MultiReader(strings.NewReader("cents=1"))).requireProblem(t, 500) // of unknown length
	require.ErrorContains(t, errors.Join(*reported...), "already read")
	call(t.Context(), parsed, nil).require(t, 200, false)
}

func TestNewRefusesBadConfig(t *testing.T) {
	db := testdb.New(t, testdb.SQLite).Open(t)
	_, err := oncehttp.New(db, oncehttp.Config{Scope: tenantOf})
	require.ErrorIs(t, err, applock.ErrNotInstalled)
	require.NoError(t, db.Use(applock.New()))
	tx := db.Begin()
	defer tx.Rollback()
	for cause, c := range map[string]struct {
		db     *gorm.DB
		config oncehttp.Config
	}{
		"not open":         {nil, oncehttp.Config{Scope: tenantOf}},
		"in a transaction": {tx, oncehttp.Config{Scope: tenantOf}},
		"Scope":            {db, oncehttp.Config{}},
		"negative":         {db, oncehttp.Config{Scope: tenantOf, MaxRequestBytes: -1}},
		"a b":              {db, oncehttp.Config{Scope: tenantOf, Table: "a b"}},
	} {
		_, err := oncehttp.New(c.db, c.config)
		require.ErrorIs(t, err, applock.ErrInvalid)
		require.ErrorContains(t, err, cause)
	}
}

func TestStatus(t *testing.T) {
	require.Equal(t, 200, oncehttp.Status(nil))
	for status, errs := range map[int][]error{
		422: {once.ErrConflict},
		503: {applock.ErrTimeout, applock.ErrDeadlock, applock.ErrCanceled, applock.ErrLockLost, applock.ErrCommitUnknown},
		500: {applock.ErrInvalid, applock.ErrStaleSnapshot, context.Canceled},
	} {
		for _, err := range errs {
			err = fmt.Errorf("secret: %w", err)
			require.Equal(t, status, oncehttp.Status(err))
			w := httptest.NewRecorder()
			oncehttp.WriteError(w, err)
			answer{status: w.Code, header: w.Header(), body: w.Body.String()}.requireProblem(t, status)
			require.NotContains(t, w.Body.String(), "secret")
		}
	}
}
