package once_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
)

type Payment struct {
	ID        int64
	InvoiceID int64
	Cents     int64
}

func ExampleDo() {
	db, err := gorm.Open(sqlite.Open("file:payments?mode=memory&cache=shared"))
	if err != nil {
		log.Fatal(err)
	}
	if pool, err := db.DB(); err == nil {
		defer func() { _ = pool.Close() }()
	}
	if err := db.AutoMigrate(&Payment{}); err != nil {
		log.Print(err)
		return
	}
	if err := payTwice(db); err != nil {
		log.Print(err)
	}
	// Output:
	// payment 1, replayed: false
	// payment 1, replayed: true
}

func payTwice(db *gorm.DB) error {
	if err := db.Use(applock.New()); err != nil {
		return err
	}
	if err := once.Migrate(db); err != nil {
		return err
	}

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

func ExamplePeek() {
	db, err := gorm.Open(sqlite.Open("file:reports?mode=memory&cache=shared"))
	if err != nil {
		log.Fatal(err)
	}
	if pool, err := db.DB(); err == nil {
		defer func() { _ = pool.Close() }()
	}
	op := once.Op{Resource: "reports", ID: "2026-11"}
	err = errors.Join(db.Use(applock.New()), once.Migrate(db))
	if err == nil {
		_, _, err = once.Do(db, op, func(*gorm.DB) (string, error) { return "sent", nil })
	}
	if err != nil {
		log.Print(err)
		return
	}

	fmt.Println(once.Peek[string](db, once.DefaultTable, op))
	// Output: sent true <nil>
}

func ExampleTable_DDL() {
	statements, err := once.Table("billing.operations").DDL("postgres")
	if err != nil {
		log.Fatal(err)
	}
	for _, statement := range statements {
		fmt.Println(statement + ";")
	}
	// Output:
	// CREATE TABLE IF NOT EXISTS "billing"."operations" (
	//   op_key bytea NOT NULL PRIMARY KEY,
	//   resource text NOT NULL,
	//   op_id text NOT NULL,
	//   request_hash bytea NOT NULL,
	//   result bytea NULL,
	//   created_at timestamptz NOT NULL
	// );
	// CREATE INDEX IF NOT EXISTS "operations_created_at" ON "billing"."operations" (created_at);
}
