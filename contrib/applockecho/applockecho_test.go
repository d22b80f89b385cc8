package applockecho_test

import (
	"context"
	"errors"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/labstack/echo/v4"
	"github.com/labstack/echo/v4/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/contrib/applockecho"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testweb"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

var errDeclined = errors.New("declined")

var handlers = map[string]echo.HandlerFunc{
	"ok":              func(c echo.Context) error { return c.String(201, c.Response().Header().Get("X-Request-Id")) },
	"500":             func(c echo.Context) error { return c.String(500, "failed") },
	"error":           func(echo.Context) error { return errors.New("failed") },
	"http-error":      func(echo.Context) error { return echo.NewHTTPError(409, "taken") },
	"rendered-later":  func(echo.Context) error { return errDeclined },
	"rendered-inside": func(c echo.Context) error { c.Error(echo.ErrNotFound); return echo.ErrNotFound },
	"logged":          middleware.LoggerWithConfig(middleware.LoggerConfig{Output: io.Discard})(func(echo.Context) error { return echo.ErrNotFound }),
	"error-after-201": func(c echo.Context) error { return errors.Join(c.String(201, "paid"), errDeclined) },
	"panic":           func(c echo.Context) error { _ = c.String(201, "paid"); panic("boom") },
}

func TestEcho(t *testing.T) {
	const internal = `{"message":"Internal Server Error"}` + "\n"
	testweb.Framework{
		Router: func(stack []testweb.Middleware, work func(context.Context, *gorm.DB)) http.Handler {
			e := echo.New()
			e.Logger.SetOutput(io.Discard)
			e.Use(middleware.Recover(), middleware.RequestID(), func(next echo.HandlerFunc) echo.HandlerFunc {
				return func(c echo.Context) error {
					err := next(c)
					assert.Nil(t, applockecho.Tx(c))
					if errors.Is(err, errDeclined) {
						return c.String(402, "declined")
					}
					return err
				}
			})
			for _, m := range stack {
				e.Use(applockecho.Wrap(m))
			}
			e.POST("/accounts/:id/:how", func(c echo.Context) error {
				work(c.Request().Context(), applockecho.Tx(c))
				return handlers[c.Param("how")](c)
			})
			return e
		},
		Failures: map[string]testweb.Failure{
			"500": {Status: 500, Body: "failed"}, "error": {Status: 500, Body: internal}, "panic": {Status: 500, Body: internal},
			"rendered-later": {Status: 402, Body: "declined"}, "error-after-201": {Status: 402, Body: "declined"},
			"http-error":      {Status: 409, Body: `{"message":"taken"}` + "\n"},
			"logged":          {Status: 404, Body: `{"message":"Not Found"}` + "\n"},
			"rendered-inside": {Status: 404, Body: `{"message":"Not Found"}` + "\n"},
		},
	}.Test(t)
}

func TestErrorKeepsItsHeaders(t *testing.T) {
	s, e := testweb.New(t, testdb.New(t, testdb.SQLite)), echo.New()
	e.POST("/", func(c echo.Context) error {
		c.Response().Header().Set("Retry-After", "5")
		return echo.ErrTooManyRequests
	}, applockecho.Wrap(s.Once()))
	s.Start(e)
	require.Equal(t, "5", s.Post("/", "k").Header.Get("Retry-After"))
}

func TestOnlyWrapMiddlewareIsWarnedOf(t *testing.T) {
	var logged strings.Builder
	log.SetOutput(&logged) // which slog writes to by default
	defer log.SetOutput(os.Stderr)
	s, e := testweb.New(t, testdb.New(t, testdb.SQLite)), echo.New()
	e.POST("/ours", func(echo.Context) error { return nil }, applockecho.Wrap(s.Once()))
	e.POST("/theirs", handlers["error"], echo.WrapMiddleware(s.Once()))
	s.Start(e)
	require.Equal(t, 200, s.Post("/ours", "a").Status)
	require.Empty(t, logged.String())
	s.Post("/theirs", "b")
	s.Post("/theirs", "c")
	require.Equal(t, 1, strings.Count(logged.String(), "applockecho.Wrap"))
}

func TestSessionStreams(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s, e := testweb.New(t, d), echo.New()
		lock := s.Lock(applockhttp.Config{Session: true, Options: []applock.Option{applock.Timeout(0)}})
		e.Any("/accounts/:id", func(c echo.Context) error {
			c.Response().WriteHeader(202)
			c.Response().Flush()
			<-c.Request().Context().Done()
			return nil
		}, applockecho.Wrap(lock))
		response, err := http.Get(s.Start(e) + "/accounts/1")
		require.NoError(t, err)
		defer func() { _ = response.Body.Close() }()
		require.Equal(t, 202, response.StatusCode)
		require.Equal(t, 503, s.Post("/accounts/1", "").Status)
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}
