package applock_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func useLockTable(db *gorm.DB) error {
	if err := db.Use(applock.New(applock.LockTable(""), applock.Retry(5))); err != nil {
		return err
	}
	return applock.MigrateLocks(db)
}

func ExampleLockTable() {
	dir, _ := os.MkdirTemp("", "applock")
	defer func() { _ = os.RemoveAll(dir) }()
	db, err := gorm.Open(sqlite.Open(filepath.Join(dir, "app.db")))
	if err == nil {
		err = useLockTable(db)
	}
	for i := 0; i < 2 && err == nil; i++ {
		err = applock.WithSessionLock(db, "export", func(ctx context.Context) error {
			token, _ := applock.Token(ctx)
			fmt.Println("holder", token)
			return nil
		})
	}
	if err != nil {
		log.Print(err)
	} else if pool, err := db.DB(); err == nil {
		_ = pool.Close()
	}
	// Output:
	// holder 1
	// holder 2
}
