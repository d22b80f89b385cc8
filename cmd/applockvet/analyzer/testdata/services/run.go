package services

import (
	"context"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func run(outer context.Context, db *gorm.DB, r repository) {
	applock.Run(outer, db, "a", func(context.Context) error { return r.Save(outer) }) // want `never uses its own context`
	applock.Run(outer, db, "a", func(ctx context.Context) error {
		db.Create(&Invoice{})                        // want `db is outside.*give it fn's own context`
		shared.WithContext(outer).Create(&Invoice{}) // want `shared is outside`
		save(db)                                     // want `db is outside`

		save(db.WithContext(ctx))
		shared.WithContext(applock.Detach(ctx)).Create(&Invoice{})
		invoices, r := gorm.G[Invoice](db), newRepository(db)
		invoices.Find(ctx)
		applock.Run(ctx, db, "b", func(context.Context) error { return r.Save(ctx) })
		return applock.WithAppLock(db.WithContext(ctx), "c", func(*gorm.DB) error {
			return shared.WithContext(ctx).Create(&Invoice{}).Error
		})
	})
}
