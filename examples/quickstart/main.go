// Quickstart is the smallest program that takes a lock.
package main

import (
	"fmt"
	"log"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func main() {
	db, err := gorm.Open(sqlite.Open(":memory:"))
	if err != nil {
		log.Fatal(err)
	}
	if err := db.Use(applock.New()); err != nil {
		log.Fatal(err)
	}

	err = applock.WithAppLock(db, "invoice:481", func(tx *gorm.DB) error {
		mode, err := applock.Held(tx, "invoice:481")
		fmt.Println("invoice:481 is held:", mode)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}
