// Shards starts three replicas that elect a leader and divide six shards, kills the leader, and
// checks that the others take over and that no duty ever had two writers.
// The part to copy is replica.go.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/examples/internal/demo"
)

// Entry is numbered by reading the last number first, so two writers of a duty would repeat one.
type Entry struct {
	ID      int
	Duty    string `gorm:"size:20;index"`
	Number  int
	Replica string `gorm:"size:20"`
}

const (
	shards   = 6
	duties   = shards + 1
	interval = 100 * time.Millisecond
)

func main() { demo.Main(run) }

func run(dsn string) error {
	db, err := demo.Open(dsn)
	if err != nil {
		return err
	}
	if err := demo.UseSessionLocks(db); err != nil {
		return err
	}
	if name := demo.Role(); name != "" {
		return serve(db, name)
	}
	if err := demo.Reset(db, &Entry{}); err != nil {
		return err
	}
	if err := killTheLeader(db, dsn); err != nil {
		return err
	}
	var repeated []string
	if err := db.Model(&Entry{}).Group("duty, number").Having("COUNT(*) > 1").Pluck("duty", &repeated).Error; err != nil {
		return err
	} else if len(repeated) > 0 {
		return fmt.Errorf("two replicas wrote at once for %v", repeated)
	}
	fmt.Println("No duty ever had two writers.")
	return db.Migrator().DropTable(&Entry{})
}

func serve(db *gorm.DB, name string) error {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	return Replica{DB: db, Shards: shards, MaxShards: shards / 2, Interval: interval, Step: func(tx *gorm.DB, duty string) error {
		var last int
		if err := tx.Model(&Entry{}).Where("duty = ?", duty).Select("COALESCE(MAX(number), 0)").Scan(&last).Error; err != nil {
			return err
		}
		return tx.Create(&Entry{Duty: duty, Number: last + 1, Replica: name}).Error
	}}.Run(ctx)
}

func killTheLeader(db *gorm.DB, dsn string) error {
	kills := map[string]func(){}
	defer func() {
		for _, kill := range kills {
			kill()
		}
	}()
	for _, name := range []string{"replica 1", "replica 2", "replica 3"} {
		kill, err := demo.Start(dsn, name)
		if err != nil {
			return err
		}
		kills[name] = kill
	}
	first, err := awaitOwners(db, "nobody")
	if err != nil {
		return err
	}
	kills[first]()
	second, err := awaitOwners(db, first)
	if err == nil {
		fmt.Printf("The leader, %s, was killed. Now %s leads, and all %d shards have an owner.\n", first, second, shards)
	}
	return err
}

// awaitOwners returns the leader once every duty has been done a few times by others than dead.
func awaitOwners(db *gorm.DB, dead string) (leader string, err error) {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(interval) {
		var done []string
		if err := db.Model(&Entry{}).Where("replica <> ?", dead).Group("duty").Having("COUNT(*) >= 3").Pluck("duty", &done).Error; err != nil {
			return "", err
		}
		if len(done) == duties {
			var last Entry
			err := db.Where("duty = ?", "leader").Last(&last).Error
			return last.Replica, err
		}
	}
	return "", errors.New("some duty found no owner")
}
