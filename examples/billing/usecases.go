package main

import (
	"context"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// billing has the use cases.
type billing struct {
	db       *gorm.DB // only for Run
	invoices invoices
	messages messages
}

func newBilling(db *gorm.DB) billing { return billing{db, invoices{db}, messages{db}} }

// draft adds an invoice with the tenant's next number. Its route holds the tenant's lock, so no two
// requests read the same last number.
func (b billing) draft(ctx context.Context, tenant string, cents int64) (Invoice, error) {
	last, err := b.invoices.lastNumber(ctx, tenant)
	if err != nil {
		return Invoice{}, err
	}
	invoice := Invoice{Tenant: tenant, Number: last + 1, Cents: cents, Currency: "EUR", Status: "draft"}
	return invoice, b.invoices.add(ctx, invoice)
}

var errNotDraft = errors.New("the invoice is not a draft")

// receiptDelay is short so that you can watch it.
const receiptDelay = 3 * time.Second

// finalize changes the invoice, and queues its charge and its receipt: all commit, or none does. It
// takes its own lock, so a job can call it too. In a request it joins the request's transaction.
func (b billing) finalize(ctx context.Context, tenant string, number int64) (invoice Invoice, err error) {
	err = applock.Run(ctx, b.db, applock.Name("invoice", tenant, number), func(ctx context.Context) error {
		if invoice, err = b.invoices.get(ctx, tenant, number); err != nil {
			return err
		}
		// The Idempotency-Key stops a retry. This stops a second request with another key.
		if invoice.Status != "draft" {
			return errNotDraft
		}
		invoice.Status = "finalized"
		if err := b.invoices.saveStatus(ctx, invoice); err != nil {
			return err
		}
		if err := b.messages.queue(ctx, "charge", invoice, 0); err != nil {
			return err
		}
		return b.messages.queue(ctx, "receipt", invoice, receiptDelay)
	})
	return invoice, err
}
