package otelapplock_test

import (
	"context"
	"fmt"
	"log"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/otelapplock"
)

func Example() {
	db, err := gorm.Open(sqlite.Open(":memory:"))
	if err != nil {
		log.Fatal(err)
	}
	observer, err := otelapplock.New(otelapplock.Config{}) // the global providers
	if err != nil {
		log.Fatal(err)
	}
	if err := db.Use(applock.New(applock.Observe(observer))); err != nil {
		log.Fatal(err)
	}
	fmt.Println(applock.WithAppLock(db, "invoice:481", func(*gorm.DB) error { return nil }))
	// Output: <nil>
}

func ExampleInstrumentOutbox() {
	db, err := gorm.Open(sqlite.Open(":memory:"))
	if err != nil {
		log.Fatal(err)
	}
	err = otelapplock.InstrumentOutbox(db, otelapplock.Config{})
	fmt.Println(err)
	// Output: <nil>
}

type printer struct{}

func (printer) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventResult {
		fmt.Println(e.Locks[0].Resource, e.Outcome)
	}
}

// An observer of your own runs beside this package's.
func Example_ownObserver() {
	db, err := gorm.Open(sqlite.Open(":memory:"))
	if err != nil {
		log.Fatal(err)
	}
	observer, err := otelapplock.New(otelapplock.Config{})
	if err != nil {
		log.Fatal(err)
	}
	if err := db.Use(applock.New(applock.Observe(observer), applock.Observe(printer{}))); err != nil {
		log.Fatal(err)
	}
	if err := applock.WithAppLock(db, "invoice:481", func(*gorm.DB) error { return nil }); err != nil {
		log.Fatal(err)
	}
	// Output: invoice:481 granted
}
