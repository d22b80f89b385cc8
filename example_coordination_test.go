package applock_test

import (
	"context"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func purge(tx *gorm.DB) error { return tx.Where("status = ?", "void").Delete(&Invoice{}).Error }

func ExampleTryWithAppLock() {
	db, closeDB := openExample()
	defer closeDB()

	ran, err := applock.TryWithAppLock(db, "purge", purge) // (false, nil) if somebody else is at it

	fmt.Println(ran, err)
	// Output: true <nil>
}

func ExampleSlots() {
	db, closeDB := openExample()
	defer closeDB()
	export := func(tx *gorm.DB) error { return tx.Find(&[]Invoice{}).Error }

	err := applock.WithAppLock(db, "export", export, applock.Slots(4)) // at most four at once

	fmt.Println(err)
	// Output: <nil>
}

func ExampleWithFreeLocks() {
	db, closeDB := openExample()
	defer closeDB()
	due := []string{"report:7", "report:3", "report:9"}
	sendIfStillDue := func(_ *gorm.DB, names []string) error {
		fmt.Println(names)
		return nil
	}

	ran, err := applock.WithFreeLocks(db, due, 2, func(tx *gorm.DB, taken []string) error {
		return sendIfStillDue(tx, taken) // another worker may have finished one since due was read
	})

	fmt.Println(ran, err)
	// Output:
	// [report:7 report:3]
	// true <nil>
}

// Session locks need a server, so the examples below are compiled and not run. examples/shards
// runs the same calls.

var serverDB *gorm.DB

func consume(ctx context.Context) error { return serverDB.WithContext(ctx).Transaction(purge) }

func ExampleTryLockSession() {
	ownShard := func(db *gorm.DB) error {
		h, ok, err := applock.TryLockSession(db, "shard:7")
		if err != nil || !ok {
			return err // nil if the shard has another owner
		}
		go func() {
			workErr := consume(h.Context())   // which ends if the lock is lost
			fmt.Println(workErr, h.Release()) // Release reports a loss too
		}()
		return nil
	}
	must(ownShard(serverDB))
}

func ExampleLockSession() {
	h, err := applock.LockSession(serverDB, "shard:7", applock.Timeout(time.Minute))
	must(err)
	workErr := consume(h.Context())
	fmt.Println(workErr, h.Release())
}

func ExampleLead() {
	ctx, db := context.Background(), serverDB

	err := applock.Lead(db.WithContext(ctx), "leader", func(ctx context.Context) error {
		for { // ctx ends if the lock is lost, and Lead then waits for the name again
			if err := consume(ctx); err != nil {
				fmt.Println(err) // returning it would end Lead
			}
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(time.Second):
			}
		}
	})

	fmt.Println(err)
}

func ExampleFence() {
	db := serverDB

	err := applock.WithSessionLock(db, "nightly", func(ctx context.Context) error {
		return db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
			if err := applock.Fence(tx); err != nil {
				return err
			}
			return purge(tx) // the next holder of "nightly" waits until tx has ended
		})
	})

	fmt.Println(err)
}
