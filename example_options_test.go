package applock_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func ExampleNew() {
	db, closeDB := openLegacyService()
	defer closeDB()

	must(db.Use(applock.New(applock.Timeout(2 * time.Second)))) // the default for every call

	fmt.Println(applock.WithAppLock(db, "purge", purge))
	// Output: <nil>
}

func ExampleWrap() {
	db, closeDB := openExample()
	defer closeDB()

	err := applock.Wrap(db).WithAppLock("purge", purge) // the same as applock.WithAppLock(db, "purge", purge)

	fmt.Println(err)
	// Output: <nil>
}

// Line declares the template "invoice:{InvoiceID}", so creating one locks its invoice.
func ExampleTemplate() {
	db, closeDB := openExample()
	defer closeDB()
	must(db.Transaction(func(tx *gorm.DB) error {
		must(tx.Create(&Line{InvoiceID: 481}).Error)
		fmt.Println(applock.Held(tx, "invoice:481"))
		return nil
	}))
	// Output: Exclusive <nil>
}

func ExampleHeld() {
	db, closeDB := openExample()
	defer closeDB()
	must(applock.WithAppLock(db, "invoice:481", func(tx *gorm.DB) error {
		fmt.Println(applock.Held(tx, "invoice:481"))
		fmt.Println(applock.Held(tx, "invoice:482"))
		return nil
	}))
	// Output:
	// Exclusive <nil>
	// NoLock <nil>
}

func ExampleRetry() {
	db, closeDB := openExample()
	defer closeDB()

	// Up to three attempts, each of which waits up to a second for the lock.
	err := applock.WithAppLock(db, "purge", purge, applock.Timeout(time.Second), applock.Retry(2))

	fmt.Println(err)
	// Output: <nil>
}

func ExampleStrictOrder() {
	db, closeDB := openExample()
	defer closeDB()

	err := applock.WithAppLock(db, "account:2", func(tx *gorm.DB) error {
		return applock.Acquire(tx, []string{"account:1"}) // sorts before a held name
	}, applock.StrictOrder())

	fmt.Println(errors.Is(err, applock.ErrLockOrder))
	// Output: true
}

type outcomePrinter struct{}

func (outcomePrinter) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventResult {
		fmt.Println(e.Locks[0].Resource, e.Outcome)
	}
}

func ExampleObserve() {
	db, closeDB := openExample()
	defer closeDB()
	must(applock.WithAppLock(db, "purge", purge, applock.Observe(outcomePrinter{})))
	// Output: purge granted
}
