package applock_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

type Invoice struct {
	ID     int
	Status string
	Cents  int64
}

func (Invoice) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{ID}"}} }

type Line struct {
	ID        int
	InvoiceID int
}

func (Line) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{InvoiceID}"}} }

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// openExample returns an in-memory database that holds invoice 481, and has the plugin.
func openExample() (db *gorm.DB, closeDB func()) {
	db, closeDB = openLegacyService()
	must(db.Use(applock.New()))
	return db, closeDB
}

func ExampleWithAppLock() {
	db, closeDB := openLegacyService()
	defer closeDB()

	if err := db.Use(applock.New()); err != nil { // once, at start-up
		log.Fatal(err)
	}

	err := applock.WithAppLock(db, "invoice:481", func(tx *gorm.DB) error {
		var invoice Invoice
		if err := tx.First(&invoice, 481).Error; err != nil || invoice.Status != "draft" {
			return err
		}
		return tx.Model(&invoice).Update("status", "final").Error
	})

	var stored Invoice
	fmt.Println(err, db.First(&stored).Error, stored.Status)
	// Output: <nil> <nil> final
}

func ExampleWithAppLocks() {
	db, closeDB := openExample()
	defer closeDB()
	transfer := func(tx *gorm.DB) error {
		fmt.Println(applock.Held(tx, "account:1"))
		return nil
	}

	err := applock.WithAppLocks(db, []string{"account:2", "account:1"}, transfer,
		applock.Also("bank", applock.Shared), applock.Retry(3))

	must(err)
	// Output: Exclusive <nil>
}

func ExampleLock() {
	db, closeDB := openExample()
	defer closeDB()

	result := db.Scopes(applock.Lock("dunning")).Exec("UPDATE invoices SET status = 'overdue'")

	fmt.Println(result.RowsAffected, result.Error)
	// Output: 1 <nil>
}

func ExampleWithRecordLock() {
	db, closeDB := openExample()
	defer closeDB()

	invoice := Invoice{ID: 481}
	err := applock.WithRecordLock(db, &invoice, func(tx *gorm.DB) error { // locks, then reloads
		invoice.Cents += 300
		return tx.Save(&invoice).Error
	})

	fmt.Println(invoice.Cents, err)
	// Output: 1500 <nil>
}

func ExampleAcquire() {
	db, closeDB := openExample()
	defer closeDB()

	err := db.Transaction(func(tx *gorm.DB) error {
		if err := applock.Acquire(tx, []string{"invoice:481"}); err != nil { // before any read
			return err
		}
		return tx.Create(&Line{InvoiceID: 481}).Error
	})

	fmt.Println(err)
	// Output: <nil>
}

func ExampleName() {
	name := applock.Name("tenant", 7, "customer", "a:b") // tenant:7:customer:a%3Ab

	fmt.Println(name)
	// Output: tenant:7:customer:a%3Ab
}

func ExampleNamesOf() {
	db, closeDB := openExample()
	defer closeDB()
	fmt.Println(applock.NamesOf(db, []Line{{InvoiceID: 2}, {InvoiceID: 1}, {InvoiceID: 2}}))
	// Output: [invoice:1 invoice:2] <nil>
}

func ExampleCheck() {
	db, closeDB := openExample()
	defer closeDB()

	err := applock.Check(db, &Invoice{}, &Line{})

	fmt.Println(err)
	// Output: <nil>
}

func ExampleSkipModelLocks() {
	db, closeDB := openExample()
	defer closeDB()
	ctx := context.Background()

	result := db.WithContext(applock.SkipModelLocks(ctx)).Where("status = ?", "draft").Delete(&Invoice{})

	fmt.Println(result.RowsAffected)
	// Output: 1
}

// This one needs a server: SQLite has session locks only with LockTable.
func ExampleWithSessionLock() {
	db, closeDB := openExample()
	defer closeDB()

	err := applock.WithSessionLock(db, "nightly", func(ctx context.Context) error {
		// ctx ends if the lock is lost, so every step must use it.
		return db.WithContext(ctx).Where("status = ?", "void").Delete(&Invoice{}).Error
	})

	fmt.Println(errors.Is(err, applock.ErrUnsupported))
	// Output: true
}

func ExampleInspect() {
	db, closeDB := openExample()
	defer closeDB()
	must(applock.WithAppLock(db, "invoice:481", func(*gorm.DB) error {
		infos, err := applock.Inspect(db, "invoice:481")
		for _, info := range infos {
			fmt.Println(info.Granted, info.Mode, info.Local, info.SessionID)
		}
		return err
	}))
	// Output: true Exclusive true 0
}

func ExampleError() {
	db, closeDB := openExample()
	defer closeDB()
	must(applock.WithAppLock(db, "invoice:481", func(*gorm.DB) error {
		finalize := func(*gorm.DB) error { return nil }

		err := applock.WithAppLock(db, "invoice:481", finalize, applock.Timeout(0))
		var refusal *applock.Error
		if errors.As(err, &refusal) && errors.Is(err, applock.ErrTimeout) {
			fmt.Println(refusal.Resource, "is busy")
		}

		return nil
	}))
	// Output: invoice:481 is busy
}
