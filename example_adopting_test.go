package applock_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/glebarez/sqlite"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/slogapplock"
)

// openLegacyService returns an in-memory database that holds invoice 481, and has no plugin yet.
func openLegacyService() (db *gorm.DB, closeDB func()) {
	db, err := gorm.Open(sqlite.Open(":memory:"))
	must(err)
	pool, err := db.DB()
	must(err)
	pool.SetMaxOpenConns(1)
	must(errors.Join(db.AutoMigrate(&Invoice{}, &Line{}), db.Create(&Invoice{ID: 481, Status: "draft", Cents: 1200}).Error))
	return db, func() { must(pool.Close()) }
}

func ExampleReportOnly() {
	db, closeDB := openLegacyService()
	defer closeDB()

	observer, err := slogapplock.New(slogapplock.Config{})
	if err != nil {
		log.Fatal(err)
	}
	if err := db.Use(applock.New(applock.ReportOnly(), applock.Observe(observer))); err != nil {
		log.Fatal(err)
	}
	if err := applock.Check(db, &Invoice{}, &Line{}); err != nil { // after every other plugin
		log.Fatal(err)
	}

	// The log gets "applock: would lock", with this line and invoice:481.
	fmt.Println(db.Create(&Line{InvoiceID: 481}).Error)
	// Output: <nil>
}

func ExampleReportOnly_oneModelAtATime() {
	db, closeDB := openLegacyService()
	defer closeDB()
	observer, err := slogapplock.New(slogapplock.Config{})
	must(err)

	err = db.Use(applock.New(applock.ReportOnly(&Line{}), applock.Observe(observer))) // Invoice now locks

	must(err)
	must(db.Transaction(func(tx *gorm.DB) error {
		must(tx.Create(&Line{InvoiceID: 481}).Error)
		fmt.Println(applock.Held(tx, "invoice:481"))
		must(tx.Model(&Invoice{ID: 481}).Update("status", "final").Error)
		fmt.Println(applock.Held(tx, "invoice:481"))
		return nil
	}))
	// Output:
	// NoLock <nil>
	// Exclusive <nil>
}

func ExampleLockInBatches() {
	db, closeDB := openLegacyService()
	defer closeDB()
	must(db.Use(applock.New()))

	var batch []Invoice
	err := applock.LockInBatches(db.Where("status = ?", "draft"), &batch, 500, func(tx *gorm.DB) error {
		return tx.Model(&batch).Update("status", "open").Error
	})

	var stored Invoice
	fmt.Println(err, db.First(&stored).Error, stored.Status)
	// Output: <nil> <nil> open
}

// While old replicas still take an advisory lock of their own on PostgreSQL, new ones take both.
func Example_besideHandWrittenLocks() {
	db, err := gorm.Open(postgres.Open("postgres:///billing"))
	must(err)
	must(db.Use(applock.New()))
	id, finalize := 481, func(tx *gorm.DB) error { return tx.Model(&Invoice{ID: 481}).Update("status", "final").Error }

	err = applock.WithAppLock(db, applock.Name("invoice", id), func(tx *gorm.DB) error {
		if err := tx.Exec("SELECT pg_advisory_xact_lock(?)", id).Error; err != nil { // the old replicas' lock
			return err
		}
		return finalize(tx)
	})

	must(err)
}
