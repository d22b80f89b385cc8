package applocktest_test

import (
	"errors"
	"path/filepath"
	"slices"
	"testing"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applocktest"
)

// These are the manual's examples. They are tests because the package needs a *testing.T.

func openDB(t *testing.T) (*gorm.DB, *applocktest.Recorder) {
	db, err := gorm.Open(sqlite.Open(filepath.Join(t.TempDir(), "test.db")))
	if err != nil {
		t.Fatal(err)
	}
	pool, err := db.DB()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = pool.Close() })

	recorder := applocktest.NewRecorder(t)
	if err := db.Use(applock.New(recorder)); err != nil {
		t.Fatal(err)
	}
	return db, recorder
}

// transfer stands for the application's code.
func transfer(db *gorm.DB, from, to int) error {
	names := []string{applock.Name("account", from), applock.Name("account", to)}
	return applock.WithAppLocks(db, names, func(*gorm.DB) error { return nil })
}

func TestTransferHoldsBothAccounts(t *testing.T) {
	db, _ := openDB(t)
	tx := db.Begin()
	defer tx.Rollback()
	if err := transfer(tx, 2, 1); err != nil {
		t.Fatal(err)
	}
	applocktest.AssertHeld(t, tx, "account:1")
	applocktest.AssertHeld(t, tx, "account:2")
	applocktest.AssertNotHeld(t, tx, "account:3")
}

func TestTransferMakesOneRequest(t *testing.T) {
	db, recorder := openDB(t)
	if err := transfer(db, 2, 1); err != nil {
		t.Fatal(err)
	}
	want := []applock.Claim{
		{Resource: "account:1", Mode: applock.Exclusive},
		{Resource: "account:2", Mode: applock.Exclusive},
	}
	if got := recorder.Requests(); len(got) != 1 || !slices.Equal(got[0], want) {
		t.Errorf("requests: %v", got)
	}
}

func TestTransferFromBusyAccount(t *testing.T) {
	db, recorder := openDB(t)
	recorder.FailNext("account:2", applock.ErrTimeout)
	if err := transfer(db, 2, 1); !errors.Is(err, applock.ErrTimeout) {
		t.Errorf("got %v, want a timeout", err)
	}
}

func ExampleAssertHeld() {
	_ = func(t *testing.T, db *gorm.DB) { // in a test
		tx := db.Begin()
		defer tx.Rollback()
		if err := transfer(tx, 2, 1); err != nil {
			t.Fatal(err)
		}
		applocktest.AssertHeld(t, tx, "account:1")
	}
}

func ExampleRecorder() {
	_ = func(t *testing.T, db *gorm.DB) { // in a test
		recorder := applocktest.NewRecorder(t)
		if err := db.Use(applock.New(recorder)); err != nil {
			t.Fatal(err)
		}
		recorder.FailNext("account:2", applock.ErrTimeout)
		if err := transfer(db, 2, 1); !errors.Is(err, applock.ErrTimeout) {
			t.Errorf("got %v, want a timeout", err)
		}
	}
}
