package services

import (
	"context"
	"time"

	"gorm.io/gorm"

	"example.com/service/global"
	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
)

type Invoice struct{ ID int }

type repository interface{ Save(context.Context) error }

var (
	shared        *gorm.DB
	app           struct{ DB *gorm.DB }
	newRepository func(*gorm.DB) repository
	save          func(*gorm.DB) error
)

func unused(ctx context.Context, db *gorm.DB, r repository) {
	applock.WithAppLock(db.WithContext(ctx), "a", func(tx *gorm.DB) error { return r.Save(ctx) }) // want `never uses its \*gorm.DB`
	once.DoIn(db, "t", once.Op{}, func(*gorm.DB) (int, error) { return 0, r.Save(ctx) })          // want `never uses its \*gorm.DB`
	applock.WithAppLock(db, "a", func(*gorm.DB) error { return nil })
	applock.WithAppLock(db, "a", func(tx *gorm.DB) error { return r.Save(tx.Statement.Context) })
	//applock:ignore it only writes a file
	applock.WithAppLock(db, "a", func(*gorm.DB) error { return r.Save(ctx) })
}

func globals(ctx context.Context, db *gorm.DB) {
	applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
		shared.Create(&Invoice{})                     // want `shared is outside`
		app.DB.Create(&Invoice{})                     // want `app.DB is outside`
		global.DB.WithContext(ctx).Create(&Invoice{}) // want `global.DB is outside`
		global.Get().Create(&Invoice{})               // want `global.Get\(\) is outside`
		return applock.WithAppLock(tx, "b", func(*gorm.DB) error {
			return save(shared) // want `shared is outside`
		})
	})
}

func joined(ctx context.Context, db *gorm.DB) {
	applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
		db.WithContext(tx.Statement.Context).Create(&Invoice{})
		inner, cancel := context.WithTimeout(tx.Statement.Context, time.Second)
		defer cancel()
		shared.Session(&gorm.Session{Context: inner}).Create(&Invoice{})
		gorm.G[Invoice](shared).Where("id = 1").Find(inner)
		gorm.G[Invoice](shared).Where("id = 1").Find(ctx) // want `shared is outside`
		return newRepository(db).Save(inner)
	})
}
