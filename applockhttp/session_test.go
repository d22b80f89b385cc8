package applockhttp_test

import (
	"context"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
	"github.com/gorm-applock/applock/internal/testweb"
)

func isFree(t *testing.T, s *testweb.Service, name string) bool {
	ran, err := applock.TryWithAppLock(s.Rival, name, func(*gorm.DB) error { return nil })
	assert.NoError(t, err)
	return ran
}

func TestSessionStreamsUnderItsLocks(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s, finish := testweb.New(t, d), make(chan struct{})
		url := s.Start(route(func(w http.ResponseWriter, r *http.Request) {
			assert.Nil(t, applockhttp.Tx(r))
			w.(http.Flusher).Flush()
			select {
			case <-finish:
			case <-r.Context().Done():
			}
			_, _ = io.WriteString(w, "done")
		}, s.Lock(applockhttp.Config{
			Names:   func(*http.Request) []string { return []string{"b", "a", "b"} },
			Session: true, Options: []applock.Option{applock.Timeout(0)},
		})))
		response, err := http.Get(url + "/accounts/1/ok")
		require.NoError(t, err)
		defer func() { _ = response.Body.Close() }()
		require.Equal(t, 200, response.StatusCode)
		require.False(t, isFree(t, s, "a") || isFree(t, s, "b"))
		require.Equal(t, 503, s.Post("/accounts/1/ok", "").Status)
		close(finish)
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.Equal(t, "done", string(body))
		require.True(t, isFree(t, s, "a") && isFree(t, s, "b"))
	}, servers...)
}

func TestLostSessionLockIsNoSuccess(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		locktest.Skip(t, d, "keeps a lease across a cut connection")
		for how, status := range map[string]int{"silent": 503, "streaming": 200} {
			proxied, proxy := testdb.New(t, d.Engine).Proxied(t)
			s := testweb.New(t, proxied, applock.Heartbeat(200*time.Millisecond))
			s.Start(route(func(w http.ResponseWriter, r *http.Request) {
				if how == "streaming" {
					assert.NoError(t, http.NewResponseController(w).Flush())
				}
				proxy.Cut()
				<-r.Context().Done()
				assert.ErrorIs(t, context.Cause(r.Context()), applock.ErrLockLost)
			}, s.Lock(applockhttp.Config{Session: true})))
			a := s.Post("/accounts/1/ok", "")
			require.Equal(t, status, a.Status)
			require.Equal(t, how == "streaming", a.Err != nil)
			require.ErrorIs(t, <-s.Reported, applock.ErrLockLost)
		}
	}, servers...)
}

func TestSessionNamesLastUntilAnOuterCommit(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := testweb.New(t, d)
		between := func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				next.ServeHTTP(w, r)
				assert.False(t, isFree(t, s, "account:1"))
			})
		}
		session := s.Lock(applockhttp.Config{Session: true})
		for key, stack := range map[string][]testweb.Middleware{"inside": {s.Once(), between, session}, "outside": {session, between, s.Once()}} {
			s.Start(route(answerHow(s), stack...))
			require.Equal(t, 201, s.Post("/accounts/1/201", key).Status)
			require.True(t, s.Post("/accounts/1/201", key).Replayed())
		}
		require.EqualValues(t, 2, s.Effects())
	}, servers...)
}
