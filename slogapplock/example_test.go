package slogapplock_test

import (
	"fmt"
	"log"
	"time"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/slogapplock"
)

func Example() {
	db, err := gorm.Open(sqlite.Open(":memory:"))
	if err != nil {
		log.Fatal(err)
	}
	observer, err := slogapplock.New(slogapplock.Config{SlowWait: 250 * time.Millisecond})
	if err != nil {
		log.Fatal(err)
	}
	if err := db.Use(applock.New(applock.Observe(observer))); err != nil {
		log.Fatal(err)
	}
	fmt.Println(applock.WithAppLock(db, "invoice:481", func(*gorm.DB) error { return nil }))
	// Output: <nil>
}
