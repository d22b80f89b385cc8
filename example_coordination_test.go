package applock_test

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func purge(tx *gorm.DB) error { return tx.Where("status = ?", "void").Delete(&Invoice{}).Error }

func ExampleTryWithAppLock() {
	db, closeDB := openExample()
	defer closeDB()

	ran, err := db.TryWithAppLock("purge", purge) // (false, nil) if somebody else is at it

	fmt.Println(ran, err)
	// Output: true <nil>
}

func ExampleSlots() {
	db, closeDB := openExample()
	defer closeDB()
	export := func(tx *gorm.DB) error { return tx.Find(&[]Invoice{}).Error }

	err := db.WithAppLock("export", export, applock.Slots(4)) // at most four at once

	fmt.Println(err)
	// Output: <nil>
}

func ExampleWithFreeLocks() {
	db, closeDB := openExample()
	defer closeDB()
	due := []string{"report:7", "report:3", "report:9"}
	sendIfStillDue := func(_ *gorm.DB, names []string) error {
		fmt.Println(names)
		return nil
	}

	ran, err := db.WithFreeLocks(due, 2, func(tx *gorm.DB, taken []string) error {
		return sendIfStillDue(tx, taken) // another worker may have finished one since due was read
	})

	fmt.Println(ran, err)
	// Output:
	// [report:7 report:3]
	// true <nil>
}
