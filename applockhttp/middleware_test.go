package applockhttp_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testweb"
	"github.com/gorm-applock/applock/once/oncehttp"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

var servers = []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer}

func route(handle http.HandlerFunc, stack ...testweb.Middleware) http.Handler {
	handler, mux := http.Handler(handle), http.NewServeMux()
	for _, middleware := range slices.Backward(stack) {
		handler = middleware(handler)
	}
	mux.Handle("/accounts/{id}/{how}", handler)
	return mux
}

// answerHow writes an effect, and answers with the status in the path.
func answerHow(s *testweb.Service) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		s.Write(r.Context(), applockhttp.Tx(r))
		status, _ := strconv.Atoi(r.PathValue("how"))
		w.WriteHeader(status)
	}
}

func TestNetHTTP(t *testing.T) {
	outside := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			defer func() {
				if recover() != nil {
					w.WriteHeader(http.StatusInternalServerError)
				}
			}()
			w.Header().Set("X-Request-Id", rand.Text())
			next.ServeHTTP(w, r)
		})
	}
	testweb.Framework{
		Router: func(stack []testweb.Middleware, work func(context.Context, *gorm.DB)) http.Handler {
			return outside(route(func(w http.ResponseWriter, r *http.Request) {
				work(r.Context(), applockhttp.Tx(r))
				if r.PathValue("how") == "502" {
					http.Error(w, "failed", http.StatusBadGateway)
					return
				}
				w.WriteHeader(http.StatusCreated)
				_, _ = io.WriteString(w, w.Header().Get("X-Request-Id"))
				if r.PathValue("how") == "panic" {
					panic("boom")
				}
			}, stack...))
		},
		Failures: map[string]testweb.Failure{"502": {Status: 502, Body: "failed\n"}, "panic": {Status: 500}},
	}.Test(t)
}

func TestOnlyAStatusBelow400Commits(t *testing.T) {
	s := testweb.New(t, testdb.New(t, testdb.SQLite))
	s.Start(route(answerHow(s), s.Lock(applockhttp.Config{})))
	for status, commits := range map[int]bool{200: true, 204: true, 399: true, 400: false, 409: false, 500: false} {
		before := s.Effects()
		require.Equal(t, status, s.Post(fmt.Sprint("/accounts/1/", status), "").Status)
		require.Equal(t, commits, s.Effects() > before, status)
	}
}

func TestRefusalUndoesWritesInEitherOrder(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := testweb.New(t, d)
		for _, s.DB.DisableNestedTransaction = range []bool{false, true} {
			lock, once, key := s.Lock(applockhttp.Config{}), s.Once(), rand.Text()
			for _, stack := range [][]testweb.Middleware{{lock, once}, {once, lock}} {
				s.Start(route(answerHow(s), stack...))
				require.Equal(t, 402, s.Post("/accounts/1/402", key).Status)
				require.Zero(t, s.Effects())
			}
			require.Equal(t, !s.DB.DisableNestedTransaction, s.Post("/accounts/1/402", key).Replayed())
		}
	})
}

func TestRequestsOfOneAccountTakeTurns(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := testweb.New(t, d)
		// Each request writes the number of rows that it has read.
		count := func(w http.ResponseWriter, r *http.Request) {
			var n int64
			tx := applockhttp.Tx(r)
			applockhttp.WriteError(w, errors.Join(tx.Table("effects").Count(&n).Error, tx.Exec("INSERT INTO effects VALUES (?)", n).Error))
		}
		patient := applockhttp.Config{Options: []applock.Option{applock.Timeout(applock.Forever)}}
		replica := *s
		replica.DB = s.Rival
		s.Start(route(count, s.Lock(patient), s.Once()))
		replica.Start(route(count, replica.Once(), replica.Lock(patient)))
		var wg sync.WaitGroup
		for i := range 20 {
			wg.Go(func() {
				assert.Equal(t, 200, []*testweb.Service{s, &replica}[i%2].Post("/accounts/1/ok", strconv.Itoa(i)).Status)
			})
		}
		wg.Wait()
		var distinct int
		require.NoError(t, s.DB.Raw("SELECT COUNT(DISTINCT n) FROM effects").Scan(&distinct).Error)
		require.Equal(t, 20, distinct)
	})
}

func TestBusyKeyInsideALockIs409(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := testweb.New(t, d)
		s.Start(route(answerHow(s), s.Lock(applockhttp.Config{}), s.Once()))
		require.NoError(t, applock.WithAppLock(s.Rival, "!idempotency:acme:k", func(*gorm.DB) error {
			require.Equal(t, 409, s.Post("/accounts/1/200", "k").Status)
			return nil
		}))
	}, servers...)
}

func TestAnotherDatabaseIsNotJoined(t *testing.T) {
	keys, accounts := testweb.New(t, testdb.New(t, testdb.SQLite)), testweb.New(t, testdb.New(t, testdb.SQLite))
	keys.Start(route(func(w http.ResponseWriter, r *http.Request) {
		keys.Write(r.Context(), oncehttp.Tx(r))
		answerHow(accounts)(w, r)
	}, keys.Once(), accounts.Lock(applockhttp.Config{})))
	require.Equal(t, 200, keys.Post("/accounts/1/200", "k").Status)
	require.Equal(t, []int64{1, 1}, []int64{keys.Effects(), accounts.Effects()})
}

func TestNamesFromTheBody(t *testing.T) {
	s := testweb.New(t, testdb.New(t, testdb.SQLite))
	s.Start(route(func(w http.ResponseWriter, r *http.Request) {
		if tx := applockhttp.Tx(r); tx != nil {
			mode, _ := applock.Held(tx, "b")
			w.Header().Set("Held", mode.String())
		}
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body)
	}, s.Lock(applockhttp.Config{
		Names: func(r *http.Request) (names []string) {
			_ = json.NewDecoder(r.Body).Decode(&names)
			return names
		},
		Options:         []applock.Option{applock.MaxLocks(2)},
		MaxRequestBytes: 5000, MaxResponseBytes: 1000,
	})))
	send := func(body string) testweb.Answer { return s.Send(t.Context(), "/accounts/1/ok", "", body) }

	padded := `["b","a"]` + strings.Repeat(" ", 900)
	a := send(padded)
	require.Equal(t, padded, a.Body)
	require.Equal(t, "Exclusive", a.Header.Get("Held"))

	unlocked := `[]` + strings.Repeat(" ", 9000)
	a = send(unlocked)
	require.Equal(t, unlocked, a.Body)
	require.Empty(t, a.Header.Get("Held"))

	for _, bad := range []string{`[""]`, `["a\u0000"]`, `["a","b","c"]`, `["` + strings.Repeat("x", 4097) + `"]`} {
		a = send(bad)
		require.Equal(t, 400, a.Status)
		require.Contains(t, a.Body, "#name-invalid")
	}
	require.Equal(t, 413, send(strings.Repeat(" ", 5000)+`["a"]`).Status)
	require.Equal(t, 413, send(`["a"]`+strings.Repeat(" ", 5000)).Status)
	require.Empty(t, s.Reported)
	require.Equal(t, 500, send(`["a"]`+strings.Repeat(" ", 1000)).Status)
	require.ErrorContains(t, <-s.Reported, "MaxResponseBytes")
}

func TestResponseWaitsForTheCommit(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		proxied, proxy := d.Proxied(t)
		s := testweb.New(t, proxied, applock.Retry(3))
		s.Start(route(answerHow(s), s.Lock(applockhttp.Config{})))
		proxy.CutAtCommit(false)
		a := s.Post("/accounts/1/201", "")
		require.Equal(t, 503, a.Status)
		require.Contains(t, a.Body, "#commit-unknown")
		require.Zero(t, s.Effects())
	}, servers...)
}

// The middleware would join that transaction, and so answer before its commit.
func TestRequestInsideRunIsRefused(t *testing.T) {
	s := testweb.New(t, testdb.New(t, testdb.SQLite), applock.JoinContext())
	other := testweb.New(t, testdb.New(t, testdb.SQLite), applock.JoinContext())
	inRun := func(db *gorm.DB) testweb.Middleware {
		return func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				assert.NoError(t, applock.Run(r.Context(), db, "outer", func(ctx context.Context) error {
					next.ServeHTTP(w, r.WithContext(ctx))
					return nil
				}))
			})
		}
	}
	for _, middleware := range []testweb.Middleware{s.Lock(applockhttp.Config{}), s.Once()} {
		for _, key := range []string{"", rand.Text()} {
			before := s.Effects()
			s.Start(route(answerHow(s), inRun(s.DB), middleware))
			require.Equal(t, 500, s.Post("/accounts/1/201", key).Status)
			require.ErrorIs(t, <-s.Reported, applock.ErrInvalid)
			require.Equal(t, before, s.Effects())

			s.Start(route(answerHow(s), inRun(other.DB), middleware))
			require.Equal(t, 201, s.Post("/accounts/1/201", key).Status, "Run is on another database")
		}
	}
	s.Start(route(answerHow(s), s.Once(), inRun(s.DB), s.Lock(applockhttp.Config{})))
	require.Equal(t, 201, s.Post("/accounts/1/201", "k").Status, "outer middleware holds the response back")
}

func TestNewRefusesBadConfig(t *testing.T) {
	db := testdb.New(t, testdb.SQLite).Open(t)
	names := func(*http.Request) []string { return nil }
	_, err := applockhttp.New(db, applockhttp.Config{Names: names})
	require.ErrorIs(t, err, applock.ErrNotInstalled)
	require.NoError(t, db.Use(applock.New()))
	for cause, c := range map[string]applockhttp.Config{
		"Names":         {},
		"negative":      {Names: names, MaxResponseBytes: -1},
		"MaxLocks(0)":   {Names: names, Options: []applock.Option{applock.MaxLocks(0)}},
		"session locks": {Names: names, Session: true},
	} {
		_, err := applockhttp.New(db, c)
		require.ErrorContains(t, err, cause)
	}
}
