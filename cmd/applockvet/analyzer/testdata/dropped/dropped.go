package dropped

import (
	"context"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

type Invoice struct{ ID int }

func open(db *gorm.DB) *gorm.DB { return db }

func mistakes(ctx context.Context, db *gorm.DB) {
	gorm.G[Invoice](db.Scopes(applock.Lock("a"))).Delete(ctx)                     // want `gorm.G drops the Lock`
	gorm.G[Invoice](db.Clauses(applock.Lock("a"), applock.Lock("b"))).Delete(ctx) // want `gorm.G drops the Lock`
	gorm.G[Invoice](db.Scopes(open, applock.Lock("a"))).Delete(ctx)               // want `gorm.G drops the Lock`
	locked := db.Scopes(applock.Lock("c")).WithContext(ctx)
	gorm.G[Invoice](locked).Delete(ctx) // want `gorm.G drops the Lock`
}

func correct(ctx context.Context, db *gorm.DB) {
	gorm.G[Invoice](db, applock.Lock("a")).Delete(ctx)
	gorm.G[Invoice](db.Scopes(open)).Delete(ctx)
	db.Scopes(applock.Lock("a")).Delete(&Invoice{})
}
