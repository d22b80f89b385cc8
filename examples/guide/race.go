package main

import (
	"errors"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// Entry is a deposit or, if it is negative, a withdrawal. An account's balance is their sum.
type Entry struct {
	ID      int
	Account int
	Cents   int64
}

var errTooLow = errors.New("the balance is too low")

// withdraw is step 1. It is wrong when two calls overlap.
func withdraw(db *gorm.DB, account int, cents int64) error {
	var balance int64
	err := db.Model(&Entry{}).Where("account = ?", account).Select("COALESCE(SUM(cents), 0)").Scan(&balance).Error
	if err != nil {
		return err
	}
	if balance < cents {
		return errTooLow
	}
	return db.Create(&Entry{Account: account, Cents: -cents}).Error
}

// withdrawLocked is step 2.
func withdrawLocked(db *gorm.DB, account int, cents int64) error {
	return applock.WithAppLock(db, applock.Name("account", account), func(tx *gorm.DB) error {
		return withdraw(tx, account, cents)
	})
}
