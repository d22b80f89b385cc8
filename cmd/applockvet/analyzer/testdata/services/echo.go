package services

import (
	"net/http"

	"github.com/labstack/echo/v4"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/contrib/applockecho"
	"github.com/gorm-applock/applock/once/oncehttp"
)

type server struct {
	locked, other func(http.Handler) http.Handler
}

func (s server) routes(e *echo.Echo) {
	e.Use(echo.WrapMiddleware(s.locked)) // want `use applockecho.Wrap`
	e.Use(echo.WrapMiddleware(s.other), applockecho.Wrap(s.locked))
}

func newServer(db *gorm.DB, e *echo.Echo) server {
	idempotent, _ := oncehttp.NewOptional(db, oncehttp.Config{})
	locked, _ := applockhttp.New(db, applockhttp.Config{})
	both := func(next http.Handler) http.Handler { return idempotent(locked(next)) }
	e.Use(echo.WrapMiddleware(idempotent)) // want `use applockecho.Wrap`
	e.Use(echo.WrapMiddleware(both))       // want `use applockecho.Wrap`
	return server{locked: locked}
}
