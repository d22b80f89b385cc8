package applockecho_test

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/glebarez/sqlite"
	"github.com/labstack/echo/v4"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/contrib/applockecho"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/once/oncehttp"
)

func Example() {
	db, err := gorm.Open(sqlite.Open("file:carts?mode=memory&cache=shared"))
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(db.Use(applock.New()), once.Migrate(db)); err != nil {
		log.Fatal(err)
	}
	authenticate := func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			c.Set("user", "ada")
			return next(c)
		}
	}
	userOf := func(r *http.Request) string { return applockecho.Context(r).Get("user").(string) }
	idempotent, err := oncehttp.New(db, oncehttp.Config{Scope: userOf})
	if err != nil {
		log.Fatal(err)
	}
	locked, err := applockhttp.New(db, applockhttp.Config{
		Names: func(r *http.Request) []string { return []string{applock.Name("cart", userOf(r))} },
	})
	if err != nil {
		log.Fatal(err)
	}
	checkOut := func(c echo.Context) error {
		fmt.Println(applock.Held(applockecho.Tx(c), "cart:ada"))
		return c.NoContent(http.StatusCreated)
	}
	e := echo.New()
	e.POST("/checkout", checkOut, authenticate, applockecho.Wrap(idempotent), applockecho.Wrap(locked))

	for range 2 {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/checkout", nil)
		r.Header.Set("Idempotency-Key", "7f3a")
		e.ServeHTTP(w, r)
		fmt.Println(w.Code)
	}
	// Output:
	// Exclusive <nil>
	// 201
	// 201
}
