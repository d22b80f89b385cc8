package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/outbox"
)

// The repositories take only a context. JoinContext puts their statements in its transaction.

// Invoice is a draft until it is finalized, which charges it. Each tenant numbers its own.
type Invoice struct {
	Tenant   string `json:"-"`
	Number   int64  `json:"number"`
	Cents    int64  `json:"cents"`
	Currency string `json:"currency"`
	Status   string `json:"status"`
}

type invoices struct{ db *gorm.DB }

func (r invoices) get(ctx context.Context, tenant string, number int64) (Invoice, error) {
	return gorm.G[Invoice](r.db).Where("tenant = ? AND number = ?", tenant, number).Take(ctx)
}

func (r invoices) lastNumber(ctx context.Context, tenant string) (number int64, err error) {
	err = r.db.WithContext(ctx).Model(&Invoice{}).Where("tenant = ?", tenant).Select("COALESCE(MAX(number), 0)").Scan(&number).Error
	return number, err
}

func (r invoices) add(ctx context.Context, invoice Invoice) error {
	return gorm.G[Invoice](r.db).Create(ctx, &invoice)
}

func (r invoices) saveStatus(ctx context.Context, invoice Invoice) error {
	_, err := gorm.G[Invoice](r.db).Where("tenant = ? AND number = ?", invoice.Tenant, invoice.Number).Update(ctx, "status", invoice.Status)
	return err
}

// Charge is what the payment provider is asked for.
type Charge struct {
	Invoice  int64  `json:"invoice"`
	Cents    int64  `json:"cents"`
	Currency string `json:"currency"`
}

type messages struct{ db *gorm.DB }

// queue stores a message for the payment provider. One invoice's messages are sent in order.
func (r messages) queue(ctx context.Context, topic string, invoice Invoice, delay time.Duration) error {
	payload, err := json.Marshal(Charge{Invoice: invoice.Number, Cents: invoice.Cents, Currency: invoice.Currency})
	if err != nil {
		return err
	}
	key := fmt.Sprint(invoice.Tenant, "/", invoice.Number)
	// The ID comes from the invoice, so it is the same if a failover loses this commit and the client retries.
	return outboxTable.AddAfter(r.db.WithContext(ctx), delay, outbox.Message{ID: topic + "/" + key, Topic: topic, Key: key, Payload: payload})
}
