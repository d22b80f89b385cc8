package oncehttp_test

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/once/oncehttp"
)

type Order struct {
	ID     int64
	Tenant string
}

// tenantOf stands for what the application's authentication has established.
func tenantOf(*http.Request) string { return "acme" }

func routes(db *gorm.DB) (http.Handler, error) {
	idempotent, err := oncehttp.New(db, oncehttp.Config{Scope: tenantOf})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /orders", idempotent(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		order := Order{Tenant: tenantOf(r)}
		if err := oncehttp.Tx(r).Create(&order).Error; err != nil {
			oncehttp.WriteError(w, err)
			return
		}
		w.Header().Set("Location", fmt.Sprint("/orders/", order.ID))
		w.WriteHeader(http.StatusCreated)
	})))
	return mux, nil
}

func Example() {
	db, err := gorm.Open(sqlite.Open("file:orders?mode=memory&cache=shared"))
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(db.Use(applock.New()), once.Migrate(db), db.AutoMigrate(&Order{})); err != nil {
		log.Fatal(err)
	}
	handler, err := routes(db)
	if err != nil {
		log.Fatal(err)
	}
	for _, key := range []string{"7f3a", "7f3a", "90c1"} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/orders", nil)
		r.Header.Set("Idempotency-Key", key)
		handler.ServeHTTP(w, r)
		fmt.Println(w.Code, w.Header().Get("Location"))
	}
	// Output:
	// 201 /orders/1
	// 201 /orders/1
	// 201 /orders/2
}
