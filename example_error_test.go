//go:build go1.26

package applock_test

import (
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func ExampleError() {
	db, closeDB := openExample()
	defer closeDB()
	must(db.WithAppLock("invoice:481", func(*gorm.DB) error {
		finalize := nothing

		err := db.WithAppLock("invoice:481", finalize, applock.Timeout(0))
		if refusal, ok := errors.AsType[*applock.Error](err); ok && errors.Is(err, applock.ErrTimeout) {
			fmt.Println(refusal.Resource, "is busy")
		}

		return nil
	}))
	// Output: invoice:481 is busy
}
