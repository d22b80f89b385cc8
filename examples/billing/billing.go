package main

// This file is the part to copy.

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once/oncehttp"
	"github.com/gorm-applock/applock/outbox"
)

// Invoice is a draft until it is finalized, which charges it.
type Invoice struct {
	ID       int64  `json:"id" gorm:"autoIncrement:false"`
	Tenant   string `json:"-"`
	Cents    int64  `json:"cents"`
	Currency string `json:"currency"`
	Status   string `json:"status"`
}

// AppLocks makes every write to an invoice take its lock.
func (Invoice) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{ID}"}} }

// Charge is what the payment provider is asked for.
type Charge struct {
	InvoiceID int64  `json:"invoice_id"`
	Cents     int64  `json:"cents"`
	Currency  string `json:"currency"`
}

var errNotDraft = errors.New("the invoice is not a draft")

// receiptDelay is short so that you can watch it.
const receiptDelay = 3 * time.Second

// finalize changes the invoice, and queues its charge and its receipt: all commit, or none does.
func finalize(db *gorm.DB, tenant string, id int64) (Invoice, error) {
	invoice := Invoice{ID: id}
	err := applock.WithRecordLock(db.Where("tenant = ?", tenant), &invoice, func(tx *gorm.DB) error {
		// The Idempotency-Key stops a retry. This stops a second request with another key.
		if invoice.Status != "draft" {
			return errNotDraft
		}
		if err := tx.Model(&invoice).Update("status", "finalized").Error; err != nil {
			return err
		}
		charge, err := json.Marshal(Charge{InvoiceID: invoice.ID, Cents: invoice.Cents, Currency: invoice.Currency})
		if err != nil {
			return err
		}
		// The commit wakes the relay, so the charge goes out at once.
		key := applock.Name("invoice", invoice.ID)
		if err := outboxTable.Add(tx, outbox.Message{Topic: "charge", Key: key, Payload: charge}); err != nil {
			return err
		}
		// With the same key, the receipt also waits until the provider has taken the charge.
		return outboxTable.AddAfter(tx, receiptDelay, outbox.Message{Topic: "receipt", Key: key, Payload: charge})
	})
	return invoice, err
}

// handleFinalize runs inside oncehttp, which stores its answer in the same transaction and
// sends it after the commit. A 5xx rolls back, and leaves the key free for a retry.
func handleFinalize(w http.ResponseWriter, r *http.Request) {
	id, err := strconv.ParseInt(r.PathValue("id"), 10, 64)
	if err != nil || id <= 0 {
		http.Error(w, "the invoice's id must be a positive integer", http.StatusBadRequest)
		return
	}
	switch invoice, err := finalize(oncehttp.Tx(r), tenantOf(r), id); {
	case errors.Is(err, gorm.ErrRecordNotFound):
		http.Error(w, "no such invoice", http.StatusNotFound)
	case errors.Is(err, errNotDraft):
		http.Error(w, err.Error(), http.StatusConflict)
	case err != nil:
		slog.ErrorContext(r.Context(), "finalizing failed", "invoice", id, "error", err)
		oncehttp.WriteError(w, err)
	default:
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(invoice) // oncehttp rolls back if the write fails
	}
}

// sendToProvider is the relay's delivery. It may run twice for one message, as when the provider's
// answer is lost, so the message's ID is the provider's idempotency key.
func sendToProvider(url string) func(context.Context, outbox.Message) error {
	client := &http.Client{
		Timeout: 15 * time.Second, // under a third of the relay's lease
		// A redirect can turn the POST into a GET, whose 200 would pass for a charge.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return func(ctx context.Context, m outbox.Message) error {
		path, known := map[string]string{"charge": "/charges", "receipt": "/receipts"}[m.Topic]
		if !known {
			return fmt.Errorf("unknown topic %q", m.Topic)
		}
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, url+path, bytes.NewReader(m.Payload))
		if err != nil {
			return err
		}
		request.Header.Set("Content-Type", "application/json")
		request.Header.Set("Idempotency-Key", m.ID)
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }()
		if response.StatusCode/100 != 2 {
			return fmt.Errorf("the payment provider answered %s", response.Status)
		}
		return nil
	}
}
