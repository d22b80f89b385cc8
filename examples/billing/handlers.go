package main

import (
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"strconv"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applockhttp"
	"github.com/gorm-applock/applock/once/oncehttp"
)

// tenantOf stands for your authentication. Never take the tenant from an unchecked header.
func tenantOf(*http.Request) string { return "acme" }

// routes runs each handler in a transaction. Its answer is stored there, and sent after the commit.
func routes(db *gorm.DB) (*http.ServeMux, error) {
	idempotent, err := oncehttp.New(db, oncehttp.Config{Scope: tenantOf, Table: onceTable})
	if err != nil {
		return nil, err
	}
	perTenant, err := applockhttp.New(db, applockhttp.Config{
		Names: func(r *http.Request) []string { return []string{applock.Name("account", tenantOf(r))} },
	})
	if err != nil {
		return nil, err
	}
	h, mux := handlers{newBilling(db)}, http.NewServeMux()
	mux.Handle("POST /invoices", idempotent(perTenant(http.HandlerFunc(h.draft))))
	mux.Handle("POST /invoices/{number}/finalize", idempotent(http.HandlerFunc(h.finalize)))
	return mux, nil
}

type handlers struct{ billing billing }

func (h handlers) draft(w http.ResponseWriter, r *http.Request) {
	var body struct{ Cents int64 }
	if json.NewDecoder(r.Body).Decode(&body) != nil || body.Cents <= 0 {
		http.Error(w, `the body must be like {"cents": 12500}, with a positive amount`, http.StatusBadRequest)
		return
	}
	invoice, err := h.billing.draft(r.Context(), tenantOf(r), body.Cents)
	respond(w, r, http.StatusCreated, invoice, err)
}

func (h handlers) finalize(w http.ResponseWriter, r *http.Request) {
	number, err := strconv.ParseInt(r.PathValue("number"), 10, 64)
	if err != nil {
		http.Error(w, "the invoice's number must be an integer", http.StatusBadRequest)
		return
	}
	invoice, err := h.billing.finalize(r.Context(), tenantOf(r), number)
	respond(w, r, http.StatusOK, invoice, err)
}

func respond(w http.ResponseWriter, r *http.Request, status int, invoice Invoice, err error) {
	switch {
	case errors.Is(err, gorm.ErrRecordNotFound):
		http.Error(w, "no such invoice", http.StatusNotFound)
	case errors.Is(err, errNotDraft):
		http.Error(w, err.Error(), http.StatusConflict)
	case err != nil: // a 5xx rolls back, and leaves the key free for a retry
		slog.ErrorContext(r.Context(), "request failed", "path", r.URL.Path, "error", err)
		applockhttp.WriteError(w, err)
	default:
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(invoice) // the middleware rolls back if the write fails
	}
}
