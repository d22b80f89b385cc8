package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/outbox"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func exampleDB() *gorm.DB {
	db, err := gorm.Open(sqlite.Open(":memory:"))
	must(err)
	pool, err := db.DB()
	must(err)
	pool.SetMaxOpenConns(1) // each connection would have its own database
	must(db.Use(applock.New()))
	must(outbox.Migrate(db))
	return db
}

func Example() {
	db := exampleDB()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	send := func(_ context.Context, _, topic string, payload []byte) error {
		defer stop()
		_, err := fmt.Println(topic, string(payload))
		return err
	}

	err := applock.WithAppLock(db, "invoice:481", func(tx *gorm.DB) error {
		// Finalize the invoice through tx, then:
		return outbox.Add(tx, outbox.Message{ID: "charge:481", Topic: "charge", Key: "invoice:481", Payload: []byte(`{"cents":1200}`)})
	})
	must(err)

	relay := outbox.NewRelay(db, func(ctx context.Context, m outbox.Message) error {
		return send(ctx, m.ID, m.Topic, m.Payload) // the receiver de-duplicates on m.ID
	})
	err = relay.Run(ctx) // until ctx ends
	must(err)
	// Output: charge {"cents":1200}
}

func ExampleRequeue() {
	db := exampleDB()
	must(db.Transaction(func(tx *gorm.DB) error { return outbox.Add(tx, outbox.Message{ID: "charge-481"}) }))
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	decline := func(context.Context, outbox.Message) error { return errors.New("card declined") }
	must(outbox.NewRelay(db, decline, outbox.MaxAttempts(1), outbox.OnError(func(error) { stop() })).Run(ctx))

	letters, err := outbox.DeadLetters(db, 100)
	must(err)
	for _, letter := range letters {
		fmt.Println(letter.ID, letter.LastError)
		_, err = outbox.Requeue(db, letter.ID) // or outbox.Discard
		must(err)
	}

	stats, err := outbox.Backlog(db)
	must(err)
	fmt.Println(stats.Pending, "pending,", stats.Dead, "dead")
	// Output:
	// charge-481 card declined
	// 1 pending, 0 dead
}

func ExampleTable() {
	db := exampleDB()

	const events = outbox.Table("billing_events")
	must(events.Migrate(db))
	purged, err := events.Purge(db, 7*24*time.Hour)
	must(err)
	fmt.Println(purged)
	// Output: 0
}

func ExampleAddAfter() {
	db := exampleDB()
	must(applock.WithAppLock(db, "invoice:481", func(tx *gorm.DB) error {
		return outbox.AddAfter(tx, 14*24*time.Hour, outbox.Message{ID: "reminder:481", Topic: "reminder"})
	}))
	stats, err := outbox.Backlog(db)
	must(err)
	fmt.Println(stats.Pending, "pending, age", stats.Age)

	must(applock.WithAppLock(db, "invoice:481", func(tx *gorm.DB) error {
		// The invoice is paid.
		canceled, err := outbox.Cancel(tx, "reminder:481")
		fmt.Println("canceled:", canceled)
		return err
	}))
	// Output:
	// 1 pending, age 0s
	// canceled: true
}

func ExampleWithHeaders() {
	db := exampleDB()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()

	ctx = outbox.WithHeaders(ctx, map[string]string{"tenant": "acme"})
	must(db.WithContext(ctx).Transaction(func(tx *gorm.DB) error { return outbox.Add(tx, outbox.Message{ID: "charge:481"}) }))

	must(outbox.NewRelay(db, func(ctx context.Context, m outbox.Message) error {
		defer stop()
		tenant := outbox.DeliveryOf(ctx).Headers["tenant"]
		_, err := fmt.Println(m.ID, "for", tenant)
		return err
	}).Run(ctx))
	// Output: charge:481 for acme
}

func ExamplePermanent() {
	db := exampleDB()
	must(db.Transaction(func(tx *gorm.DB) error { return outbox.Add(tx, outbox.Message{ID: "charge:481"}) }))
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	post := func(outbox.Message) (int, error) { return http.StatusBadRequest, nil }

	must(outbox.NewRelay(db, func(_ context.Context, m outbox.Message) error {
		status, err := post(m)
		if err != nil || status == http.StatusOK {
			return err
		}
		err = fmt.Errorf("the provider answered %d", status)
		switch status {
		case http.StatusBadRequest:
			return outbox.Permanent(err) // a dead letter at once
		case http.StatusTooManyRequests:
			return outbox.RetryAfter(err, time.Minute)
		}
		return err
	}, outbox.OnError(func(err error) {
		fmt.Println(err)
		stop()
	})).Run(ctx))
	// Output: outbox: applock_outbox: message charge:481: attempt 1 of 1: the provider answered 400
}

func ExampleAdd() {
	db := exampleDB()
	err := db.Transaction(func(tx *gorm.DB) error {
		must(outbox.Add(tx, outbox.Message{Topic: "charge", Key: "invoice:481"}))
		return errors.New("out of stock") // the rollback removes the message
	})
	stats, backlogErr := outbox.Backlog(db)
	must(backlogErr)
	fmt.Println(err, stats.Pending)
	// Output: out of stock 0
}
