package main

import (
	"context"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/outbox"
)

// ledger is a repository. It knows nothing of locks or transactions.
type ledger struct{ db *gorm.DB }

func (l ledger) balance(ctx context.Context, account int) (cents int64, err error) {
	err = l.db.WithContext(ctx).Model(&Entry{}).Where("account = ?", account).Select("COALESCE(SUM(cents), 0)").Scan(&cents).Error
	return cents, err
}

func (l ledger) add(ctx context.Context, entry Entry) error {
	return l.db.WithContext(ctx).Create(&entry).Error
}

// wallet has the use cases. db must have the plugin with JoinContext.
type wallet struct {
	db     *gorm.DB
	ledger ledger
}

type useCase func(ctx context.Context, account int, cents int64) error

// withdraw is step 3.
func (w wallet) withdraw(ctx context.Context, account int, cents int64) error {
	return applock.Run(ctx, w.db, applock.Name("account", account), func(ctx context.Context) error {
		balance, err := w.ledger.balance(ctx, account)
		if err != nil {
			return err
		}
		if balance < cents {
			return errTooLow
		}
		return w.ledger.add(ctx, Entry{Account: account, Cents: -cents})
	})
}

// payOut is step 5.
func (w wallet) payOut(ctx context.Context, account int, cents int64) error {
	name := applock.Name("account", account)
	return applock.Run(ctx, w.db, name, func(ctx context.Context) error {
		if err := w.withdraw(ctx, account, cents); err != nil { // joins this transaction
			return err
		}
		payload := fmt.Appendf(nil, `{"account":%d,"cents":%d}`, account, cents)
		return outbox.Add(w.db.WithContext(ctx), outbox.Message{Topic: "payout", Key: name, Payload: payload})
	})
}

// relayPayouts sends the stored payouts to the bank until ctx ends.
func relayPayouts(ctx context.Context, db *gorm.DB, sendToBank func(ctx context.Context, key string, payout []byte) error) error {
	relay := outbox.NewRelay(db, func(ctx context.Context, m outbox.Message) error {
		return sendToBank(ctx, m.ID, m.Payload) // m.ID is the bank's idempotency key
	})
	return relay.Run(ctx) // until ctx ends
}
