package once_test

import (
	"errors"
	"fmt"
	"log"
	"math/big"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
)

type Payment struct {
	ID        int64
	InvoiceID int64
	Cents     int64
}

func ExampleDo() {
	db := exampleDB()
	must(db.AutoMigrate(&Payment{}))
	must(payTwice(db))
	// Output:
	// payment 1, replayed: false
	// payment 1, replayed: true
}

func payTwice(db *gorm.DB) error {
	op := once.Op{Resource: applock.Name("invoice", 481), ID: "pay-7f3a", Request: []byte("cents=1200")}
	for range 2 {
		payment, replayed, err := once.Do(db, op, func(tx *gorm.DB) (Payment, error) {
			payment := Payment{InvoiceID: 481, Cents: 1200}
			err := tx.Create(&payment).Error
			return payment, err
		})
		if err != nil {
			return err
		}
		fmt.Printf("payment %d, replayed: %t\n", payment.ID, replayed)
	}
	return nil
}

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
	must(errors.Join(db.Use(applock.New()), once.Migrate(db)))
	return db
}

// The message's ID comes from the operation, so it is the same if a failover makes fn run again.
func ExampleDo_outbox() {
	db, op := exampleDB(), once.Op{Resource: applock.Name("invoice", 481), ID: "pay-7f3a"}
	must(outbox.Migrate(db))
	fmt.Println(once.Do(db, op, func(tx *gorm.DB) (string, error) {
		charge := outbox.Message{ID: applock.Name("charge", op.Resource, op.ID), Topic: "charge", Key: op.Resource}
		return "accepted", outbox.Add(tx, charge)
	}))
	// Output: accepted false <nil>
}

func ExampleDoWith() {
	db, op := exampleDB(), once.Op{Resource: "quotes", ID: "q-17"}
	quote := func(*gorm.DB) (*big.Float, error) { return big.NewFloat(1.25), nil }

	codec := once.Codec[*big.Float]{
		Encode: (*big.Float).GobEncode,
		Decode: func(stored []byte) (*big.Float, error) {
			rate := new(big.Float)
			return rate, rate.GobDecode(stored)
		},
	}
	rate, _, err := once.DoWith(db, once.DefaultTable, op, codec, quote)
	fmt.Println(rate, err)
	// Output: 1.25 <nil>
}

func ExamplePeek() {
	db, op := exampleDB(), once.Op{Resource: "reports", ID: "2026-11"}
	_, _, err := once.Do(db, op, func(*gorm.DB) (string, error) { return "sent", nil })
	must(err)
	fmt.Println(once.Peek[string](db, once.DefaultTable, op))
	// Output: sent true <nil>
}

func ExampleTable_Script() {
	script, err := once.Table("billing.operations").Script("postgres")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(script)
	// Output:
	// CREATE TABLE IF NOT EXISTS "billing"."operations" (
	//   op_key bytea NOT NULL PRIMARY KEY,
	//   resource text NOT NULL,
	//   op_id text NOT NULL,
	//   request_hash bytea NOT NULL,
	//   result bytea NULL,
	//   created_at timestamptz NOT NULL
	// );
	//
	// CREATE INDEX IF NOT EXISTS "operations_created_at" ON "billing"."operations" (created_at);
}
