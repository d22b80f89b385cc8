package applock_test

import (
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func ExampleTerminate() {
	db, closeDB := openExample()
	defer closeDB()
	infos, err := applock.Inspect(db, "invoice:481")
	must(err)
	for _, info := range infos {
		if info.Granted && !info.Local {
			err := applock.Terminate(db, info)
			if errors.Is(err, applock.ErrNotHeld) {
				continue // it has finished by itself
			}
			must(err)
		}
	}
	// Output:
}

func ExampleAnnounce() {
	db, closeDB := openExample()
	defer closeDB()
	must(applock.WithAppLock(db, "invoice:481", func(*gorm.DB) error {
		fmt.Println("on PostgreSQL, applock ls now shows invoice:481")
		return nil
	}, applock.Announce()))
	// Output: on PostgreSQL, applock ls now shows invoice:481
}
