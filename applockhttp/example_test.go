package applockhttp_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strconv"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/once/oncehttp"
)

type Account struct{ ID, Cents int64 }

// tenantOf stands for what the application's authentication has established.
func tenantOf(*http.Request) string { return "acme" }

func accountOf(r *http.Request) []string {
	id, err := strconv.ParseInt(r.PathValue("id"), 10, 64)
	if err != nil {
		return []string{""} // an invalid name is 400
	}
	return []string{applock.Name("account", id)}
}

func withdraw(w http.ResponseWriter, r *http.Request) {
	var account Account
	tx := applockhttp.Tx(r)
	if err := tx.First(&account, "id = ?", r.PathValue("id")).Error; err != nil {
		applockhttp.WriteError(w, err)
	} else if account.Cents < 100 {
		w.WriteHeader(http.StatusPaymentRequired)
	} else if err := tx.Model(&account).Update("cents", account.Cents-100).Error; err != nil {
		applockhttp.WriteError(w, err)
	} else {
		w.WriteHeader(http.StatusCreated)
	}
}

func routes(db *gorm.DB) (http.Handler, error) {
	locked, err := applockhttp.New(db, applockhttp.Config{Names: accountOf})
	if err != nil {
		return nil, err
	}
	idempotent, err := oncehttp.New(db, oncehttp.Config{Scope: tenantOf})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /accounts/{id}/withdrawals", idempotent(locked(http.HandlerFunc(withdraw))))
	return mux, nil
}

func Example() {
	db, err := gorm.Open(sqlite.Open("file:accounts?mode=memory&cache=shared"))
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(db.Use(applock.New()), once.Migrate(db), db.AutoMigrate(&Account{}), db.Save(&Account{ID: 7, Cents: 150}).Error); err != nil {
		log.Fatal(err)
	}
	handler, err := routes(db)
	if err != nil {
		log.Fatal(err)
	}
	for _, key := range []string{rand.Text(), rand.Text()} {
		for range 2 {
			w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/accounts/7/withdrawals", nil)
			r.Header.Set("Idempotency-Key", key)
			handler.ServeHTTP(w, r)
			fmt.Println(w.Code, w.Header().Get("Idempotent-Replayed") == "true")
		}
	}
	// Output:
	// 201 false
	// 201 true
	// 402 false
	// 402 true
}
