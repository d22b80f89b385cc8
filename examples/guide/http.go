package main

import (
	"encoding/json"
	"errors"
	"net/http"
	"strconv"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/once/oncehttp"
)

// accountOf stands for your authentication.
func accountOf(*http.Request) int { return demoAccount }

// routes is step 4.
func routes(db *gorm.DB, withdraw useCase) (http.Handler, error) {
	idempotent, err := oncehttp.New(db, oncehttp.Config{
		Scope: func(r *http.Request) string { return strconv.Itoa(accountOf(r)) }, // whose keys these are
	})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /withdrawals", idempotent(handler(withdraw)))
	return mux, nil
}

func handler(withdraw useCase) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var body struct{ Cents int64 }
		if json.NewDecoder(r.Body).Decode(&body) != nil || body.Cents <= 0 {
			http.Error(w, `the body must be like {"cents": 80}, with a positive amount`, http.StatusBadRequest)
			return
		}

		err := withdraw(r.Context(), accountOf(r), body.Cents)
		switch {
		case errors.Is(err, errTooLow):
			http.Error(w, err.Error(), http.StatusPaymentRequired)
		case err != nil:
			oncehttp.WriteError(w, err) // 503 for a busy lock, 500 for an unknown error
		default:
			w.WriteHeader(http.StatusCreated)
		}
	}
}
