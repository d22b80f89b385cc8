package applock_test

import (
	"context"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// Invoices is a repository that knows nothing of locks or transactions.
type Invoices struct{ db *gorm.DB }

func (r Invoices) Get(ctx context.Context, id uint) (Invoice, error) {
	return gorm.G[Invoice](r.db).Where("id = ?", id).First(ctx)
}

func (r Invoices) Save(ctx context.Context, invoice *Invoice) error {
	return r.db.WithContext(ctx).Save(invoice).Error
}

func ExampleRun() {
	db, closeDB := openLegacyService()
	defer closeDB()
	ctx, invoices := context.Background(), Invoices{db}
	must(db.AutoMigrate(&Invoice{}))
	must(invoices.Save(ctx, &Invoice{ID: 481, Status: "draft"}))

	err := db.Use(applock.New(applock.JoinContext()))
	must(err)

	err = applock.Run(ctx, db, applock.Name("invoice", 481), func(ctx context.Context) error {
		invoice, err := invoices.Get(ctx, 481)
		if err != nil || invoice.Status != "draft" {
			return err
		}
		invoice.Status = "final"
		return invoices.Save(ctx, &invoice)
	})
	must(err)

	invoice, err := invoices.Get(ctx, 481)
	fmt.Println(invoice.Status, err)
	// Output: final <nil>
}

type txKey struct{}

func ExampleBindContext() {
	db, closeDB := openLegacyService()
	defer closeDB()

	err := db.Use(applock.New(applock.BindContext(func(ctx context.Context, tx *gorm.DB) context.Context {
		return context.WithValue(ctx, txKey{}, tx)
	})))
	must(err)

	must(applock.Run(context.Background(), db, "invoice:481", func(ctx context.Context) error {
		mode, err := applock.Held(ctx.Value(txKey{}).(*gorm.DB), "invoice:481")
		fmt.Println(mode, applock.Detach(ctx).Value(txKey{}))
		return err
	}))
	// Output: Exclusive <nil>
}
