package main

import (
	"embed"
	"fmt"
	"io/fs"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

//go:embed migrations
var migrations embed.FS

// migrate stands for your migration tool. It keeps no versions, as each file is safe to repeat.
func migrate(db *gorm.DB) error {
	own, _ := fs.Glob(migrations, "migrations/*.sql")
	generated, _ := fs.Glob(migrations, "migrations/"+db.Name()+"/*.sql")
	if len(generated) == 0 {
		return fmt.Errorf("this example has migrations for SQLite and PostgreSQL, and none for %s", db.Name())
	}
	return applock.WithAppLock(db, "billing:migrate", func(tx *gorm.DB) error {
		for _, name := range append(own, generated...) {
			script, err := migrations.ReadFile(name)
			if err != nil {
				return err
			}
			if err := tx.Exec(string(script)).Error; err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
		return nil
	}, applock.Timeout(time.Minute))
}
