package applockgin_test

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/gin-gonic/gin"
	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/contrib/applockgin"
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
	authenticate := func(c *gin.Context) { c.Set("user", "ada") }
	userOf := func(r *http.Request) string { return applockgin.Context(r).GetString("user") }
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
	checkOut := func(c *gin.Context) {
		fmt.Println(applock.Held(applockgin.Tx(c), "cart:ada"))
		c.Status(http.StatusCreated)
	}
	router := gin.New()
	router.POST("/checkout", authenticate, applockgin.Wrap(idempotent), applockgin.Wrap(locked), checkOut)

	for range 2 {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/checkout", nil)
		r.Header.Set("Idempotency-Key", "7f3a")
		router.ServeHTTP(w, r)
		fmt.Println(w.Code)
	}
	// Output:
	// Exclusive <nil>
	// 201
	// 201
}
