package applockgin_test

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log"
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/contrib/applockgin"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testweb"
)

func TestMain(m *testing.M) {
	gin.SetMode(gin.TestMode)
	os.Exit(testdb.Main(m))
}

var errDeclined = errors.New("declined")

var handlers = map[string]gin.HandlerFunc{
	"ok":              func(c *gin.Context) { c.String(201, c.Writer.Header().Get("X-Request-Id")) },
	"500":             func(c *gin.Context) { c.String(500, "failed") },
	"status":          func(c *gin.Context) { c.Status(502) },
	"error":           func(c *gin.Context) { _ = c.Error(errors.New("nobody renders this")) },
	"rendered-later":  func(c *gin.Context) { _ = c.Error(errDeclined) },
	"error-after-201": func(c *gin.Context) { c.String(201, "paid"); _ = c.Error(errDeclined) },
	"error-and-404":   func(c *gin.Context) { c.Status(404); _ = c.Error(errors.New("missing")) },
	"abort":           func(c *gin.Context) { c.Abort() },
	"abort-200":       func(c *gin.Context) { c.AbortWithStatusJSON(200, "paid") },
	"abort-403":       func(c *gin.Context) { c.AbortWithStatusJSON(403, "no") },
	"abort-error":     func(c *gin.Context) { _ = c.AbortWithError(422, errDeclined) },
	"panic":           func(c *gin.Context) { c.String(201, "paid"); panic("boom") },
}

func TestGin(t *testing.T) {
	testweb.Framework{
		Router: func(stack []testweb.Middleware, work func(context.Context, *gorm.DB)) http.Handler {
			router := gin.New()
			router.Use(gin.RecoveryWithWriter(io.Discard), func(c *gin.Context) {
				c.Header("X-Request-Id", rand.Text())
				c.Next()
				assert.Nil(t, applockgin.Tx(c))
				if len(c.Errors) > 0 && errors.Is(c.Errors.Last(), errDeclined) {
					c.String(402, "declined")
				}
			})
			for _, middleware := range stack {
				router.Use(applockgin.Wrap(middleware))
			}
			router.POST("/accounts/:id/:how", func(c *gin.Context) {
				work(c.Request.Context(), applockgin.Tx(c))
				handlers[c.Param("how")](c)
			})
			return router
		},
		Failures: map[string]testweb.Failure{
			"500": {Status: 500, Body: "failed"}, "status": {Status: 502}, "error": {Status: 500}, "error-and-404": {Status: 404},
			"rendered-later": {Status: 402, Body: "declined"}, "error-after-201": {Status: 402, Body: "declined"},
			"abort": {Status: 500}, "abort-200": {Status: 500}, "abort-403": {Status: 403, Body: `"no"`},
			"abort-error": {Status: 422, Body: "declined"}, "panic": {Status: 500},
		},
	}.Test(t)
}

func TestAdapterThatKeepsTheWriter(t *testing.T) {
	s, router := testweb.New(t, testdb.New(t, testdb.SQLite)), gin.New()
	lock, once := s.Lock(applockhttp.Config{}), s.Once()
	keepsWriter := func(middleware testweb.Middleware) gin.HandlerFunc {
		return func(c *gin.Context) {
			middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				c.Request = r
				c.Next()
			})).ServeHTTP(c.Writer, c.Request)
			c.Abort()
		}
	}
	for name, middleware := range map[string]testweb.Middleware{"once": once, "both": func(next http.Handler) http.Handler { return once(lock(next)) }} {
		router.POST("/"+name+"/:how", keepsWriter(middleware), func(c *gin.Context) {
			s.Write(c.Request.Context(), applockgin.Tx(c))
			if c.Param("how") == "later" {
				c.Header("Retry-After", "1")
				c.Status(409)
			} else {
				handlers[c.Param("how")](c)
			}
		})
	}
	s.Start(router)
	for i, name := range []string{"once", "both"} {
		for how, want := range map[string]testweb.Failure{"500": {Status: 500, Body: "failed"}, "status": {Status: 502}, "later": {Status: 409}} {
			a := s.Post("/"+name+"/"+how, name)
			require.Equal(t, want, testweb.Failure{Status: a.Status, Body: a.Body})
		}
		require.EqualValues(t, i, s.Effects())
		require.Equal(t, 201, s.Post("/"+name+"/ok", name).Status)
		again := s.Post("/"+name+"/ok", name)
		require.True(t, again.Replayed())
		require.Equal(t, 201, again.Status)
		require.EqualValues(t, i+1, s.Effects())
	}
}

func TestNamesFromGinsContext(t *testing.T) {
	s, router := testweb.New(t, testdb.New(t, testdb.SQLite)), gin.New()
	lock := s.Lock(applockhttp.Config{Names: func(r *http.Request) []string {
		var id int
		if c := applockgin.Context(r); c.ShouldBindJSON(&id) == nil {
			return []string{applock.Name(c.GetString("tenant"), id)}
		}
		return nil
	}})
	handle := func(c *gin.Context) {
		var id int
		if c.ShouldBindJSON(&id) != nil {
			c.AbortWithStatus(204) // without names, as if we were not there
			return
		}
		mode, _ := applock.Held(applockgin.Tx(c), "acme:"+strconv.Itoa(id))
		c.String(200, mode.String())
	}
	idempotent := s.Once()
	router.Use(func(c *gin.Context) { c.Set("tenant", "acme") })
	router.POST("/", applockgin.Wrap(lock), handle)
	router.POST("/two-wraps", applockgin.Wrap(idempotent), applockgin.Wrap(lock), handle)
	router.POST("/one-wrap", applockgin.Wrap(func(next http.Handler) http.Handler { return idempotent(lock(next)) }), handle)
	s.Start(router)
	for _, path := range []string{"/", "/two-wraps", "/one-wrap"} {
		require.Equal(t, "Exclusive", s.Send(t.Context(), path, path, "7").Body, path)
	}
	require.Equal(t, 204, s.Post("/", "").Status)
}

func TestGinsOwnContextJoinsOrIsWarnedOf(t *testing.T) {
	defer log.SetOutput(os.Stderr)
	for _, c := range []struct{ joins, binds, fallback bool }{{}, {joins: true}, {joins: true, fallback: true}, {binds: true}, {binds: true, fallback: true}} {
		var logged strings.Builder
		log.SetOutput(&logged) // which slog writes to by default
		var opts []applock.Option
		if c.joins {
			opts = append(opts, applock.JoinContext())
		} else if c.binds {
			opts = append(opts, applock.BindContext(func(ctx context.Context, _ *gorm.DB) context.Context { return ctx }))
		}
		s, router := testweb.New(t, testdb.New(t, testdb.SQLite), opts...), gin.New()
		router.Use(func(g *gin.Context) {
			g.Next()
			assert.NoError(t, s.DB.WithContext(context.WithoutCancel(g)).Exec("SELECT 1").Error, "outer middleware gets no ended transaction")
		})
		router.ContextWithFallback = c.fallback
		router.POST("/", applockgin.Wrap(s.Once()), func(g *gin.Context) {
			if c.joins {
				ctx := context.WithoutCancel(g) // the driver may call Done late, which is not safe on any gin.Context
				s.Write(ctx, s.DB.WithContext(ctx))
			}
			g.Status(500)
		})
		s.Start(router)
		require.Equal(t, 500, s.Post("/", "k").Status)
		require.Zero(t, s.Effects())
		require.Equal(t, c.binds && !c.fallback, strings.Contains(logged.String(), "ContextWithFallback"))
	}
}

func TestSessionStreams(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s, router := testweb.New(t, d), gin.New()
		lock := s.Lock(applockhttp.Config{Session: true, Options: []applock.Option{applock.Timeout(0)}})
		router.Any("/accounts/:id", applockgin.Wrap(lock), func(c *gin.Context) {
			c.Status(202)
			c.Writer.Flush()
			<-c.Request.Context().Done()
		})
		response, err := http.Get(s.Start(router) + "/accounts/1")
		require.NoError(t, err)
		defer func() { _ = response.Body.Close() }()
		require.Equal(t, 202, response.StatusCode)
		require.Equal(t, 503, s.Post("/accounts/1", "").Status)
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

func TestLostSessionLockIsNoSuccess(t *testing.T) {
	for _, written := range []bool{false, true} {
		proxied, proxy := testdb.New(t, testdb.Postgres).Proxied(t)
		s, router := testweb.New(t, proxied, applock.Heartbeat(200*time.Millisecond)), gin.New()
		router.POST("/accounts/:id", gin.RecoveryWithWriter(io.Discard), applockgin.Wrap(s.Lock(applockhttp.Config{Session: true})), func(c *gin.Context) {
			if written {
				c.String(200, "paid")
			}
			proxy.Cut()
			<-c.Request.Context().Done()
		})
		s.Start(router)
		if a := s.Post("/accounts/1", ""); written {
			require.Error(t, a.Err)
		} else {
			require.Equal(t, 503, a.Status)
		}
	}
}
