package testweb

import (
	"context"
	"crypto/rand"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/internal/testdb"
)

// Framework is a web framework with our adapter.
type Framework struct {
	// Router serves POST /accounts/{id}/{how} inside stack, outermost first. Middleware outside that
	// gives each response a new X-Request-Id. The handler calls work. For the how "ok" it answers
	// 201, with the X-Request-Id that it sees as its body; otherwise it fails in that way.
	Router func(stack []Middleware, work func(ctx context.Context, tx *gorm.DB)) http.Handler
	// Failures has each how that must roll back, with the answer that the client must get.
	Failures map[string]Failure
}

// Failure is the status and body of a failed request.
type Failure struct {
	Status int
	Body   string
}

// Test runs the suite.
func (f Framework) Test(t *testing.T) {
	t.Run("stacks", func(t *testing.T) {
		Each(t, func(t *testing.T, s *Service) {
			lock, once := s.Lock(applockhttp.Config{}), s.Once()
			both := func(next http.Handler) http.Handler { return lock(once(next)) }
			for name, c := range map[string]struct {
				stack   []Middleware
				replays bool
			}{
				"lock": {[]Middleware{lock}, false}, "once": {[]Middleware{once}, true},
				"lock, once": {[]Middleware{lock, once}, true}, "once, lock": {[]Middleware{once, lock}, true},
				"composed": {[]Middleware{both}, true},
			} {
				t.Log(name)
				f.testHangUp(t, s, c.stack)
				s.Start(f.Router(c.stack, s.Write))
				f.testFailures(t, s)
				testSuccess(t, s, c.replays)
			}
		})
	})
	t.Run("busy", func(t *testing.T) { testdb.Each(t, f.testBusy) })
}

func (f Framework) testFailures(t *testing.T, s *Service) {
	before := s.Effects()
	// A failure that was stored would make the next one a conflict.
	for _, key := range []string{rand.Text(), ""} {
		for how, want := range f.Failures {
			a := s.Post("/accounts/1/"+how, key)
			require.NoError(t, a.Err, how)
			require.Equal(t, want, Failure{a.Status, a.Body}, how)
			require.Equal(t, before, s.Effects(), how)
		}
	}
}

func testSuccess(t *testing.T, s *Service, replays bool) {
	before, key := s.Effects(), rand.Text()
	first, again := s.Post("/accounts/1/ok", key), s.Post("/accounts/1/ok", key)
	require.Equal(t, []int{201, 201}, []int{first.Status, again.Status}, first.Body+again.Body)
	require.NotEmpty(t, first.Body)
	require.Equal(t, first.Header.Get("X-Request-Id"), first.Body)
	require.NotEqual(t, first.Header.Get("X-Request-Id"), again.Header.Get("X-Request-Id"))
	require.Equal(t, replays, again.Replayed())
	require.Equal(t, replays, first.Body == again.Body)
	require.Equal(t, map[bool]int64{true: 1, false: 2}[replays], s.Effects()-before)

	before = s.Effects()
	require.Equal(t, 201, s.Post("/accounts/1/ok", "").Status)
	require.Equal(t, before+1, s.Effects())
}

// testHangUp has the handler succeed after its client has gone.
func (f Framework) testHangUp(t *testing.T, s *Service, stack []Middleware) {
	before, served := s.Effects(), make(chan struct{})
	client, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	router := f.Router(stack, func(ctx context.Context, tx *gorm.DB) {
		s.Write(ctx, tx)
		hangUp()
		select {
		case <-ctx.Done():
		case <-t.Context().Done():
		}
	})
	s.Start(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer close(served)
		router.ServeHTTP(w, r)
	}))
	require.ErrorIs(t, s.Send(client, "/accounts/1/ok", rand.Text(), "body").Err, context.Canceled)
	<-served
	require.Equal(t, before, s.Effects())
}

func (f Framework) testBusy(t *testing.T, d *testdb.Database) {
	s := New(t, d)
	s.Start(f.Router([]Middleware{s.Lock(applockhttp.Config{Options: []applock.Option{applock.Timeout(0)}})}, s.Write))
	//applock:ignore the rival only holds the name
	require.NoError(t, applock.WithAppLock(s.Rival, "account:7", func(*gorm.DB) error {
		a := s.Post("/accounts/7/ok", "")
		require.Equal(t, 503, a.Status)
		require.Equal(t, "1", a.Header.Get("Retry-After"))
		require.Contains(t, a.Body, `#busy"`)
		require.NotContains(t, a.Body, "account")
		require.ErrorIs(t, <-s.Reported, applock.ErrTimeout)
		return nil
	}))
	require.Equal(t, 400, s.Post("/accounts/%00/ok", "").Status)
	require.Zero(t, s.Effects())
	require.Equal(t, 201, s.Post("/accounts/7/ok", "").Status)
}
