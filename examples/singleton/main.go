// Singleton schedules a cron job on two replicas, lets a third repeat every tick late, and checks
// that each tick ran once. The part to copy is nightly.go.
package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/go-co-op/gocron/v2"
	"github.com/google/uuid"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/examples/internal/demo"
	"github.com/gorm-applock/applock/once"
)

// Reminder is the job's work, which it does in many transactions.
type Reminder struct {
	ID       int
	Tick     int64
	Customer int
}

const (
	jobName   = "applock-demo-reminders"
	customers = 50
	ticks     = 3
	late      = "replica 3 (late)"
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
	if replica := demo.Role(); replica != "" {
		return work(db, replica)
	}

	if err := errors.Join(once.Migrate(db), demo.Reset(db, &Reminder{})); err != nil {
		return err
	}
	onTime, err := demo.Race(dsn, "replica 1", "replica 2")
	if err != nil {
		return err
	}
	afterwards, err := demo.Race(dsn, late)
	var sent []int
	if err := errors.Join(err, db.Model(&Reminder{}).Group("tick").Pluck("COUNT(*)", &sent).Error); err != nil {
		return err
	}
	fmt.Println(strings.Join(slices.Concat(onTime, afterwards), "\n"))
	if len(sent) == 0 || slices.Min(sent) != customers || slices.Max(sent) != customers {
		return fmt.Errorf("the job did not run once per tick: %d customers got %v reminders", customers, sent)
	}
	fmt.Printf("At each tick, %d customers got %d reminders.\n", customers, sent[0])
	return db.Migrator().DropTable(&Reminder{})
}

func work(db *gorm.DB, replica string) error {
	ran := make(chan time.Time, 100)
	remind := func(ctx context.Context, tick time.Time) error {
		for customer := range customers {
			if err := db.WithContext(ctx).Create(&Reminder{Tick: tick.Unix(), Customer: customer}).Error; err != nil {
				return err
			}
		}
		ran <- tick
		return nil
	}
	demo.AwaitStart()
	start := everySecond
	if replica == late {
		start = repeatTicks
	}
	err := start(db, remind)
	fmt.Println(replica, "ran the job", len(ran), "times")
	return err
}

func everySecond(db *gorm.DB, job Job) error {
	s, err := gocron.NewScheduler()
	if err != nil {
		return err
	}
	results := make(chan error, ticks)
	report := gocron.WithEventListeners(
		gocron.AfterJobRuns(func(uuid.UUID, string) { results <- nil }),
		gocron.AfterJobRunsWithError(func(_ uuid.UUID, _ string, err error) { results <- err }))
	started := make(chan struct{}, ticks)
	onlyAFew := gocron.WithEventListeners(gocron.BeforeJobRunsSkipIfBeforeFuncErrors(func(uuid.UUID, string) error {
		select {
		case started <- struct{}{}:
			return nil
		default:
			return errors.New("enough")
		}
	}))
	if err := Schedule(s, db, jobName, "* * * * * *", time.Second, job, report, onlyAFew); err != nil {
		return err
	}
	s.Start()
	for range ticks {
		err = errors.Join(err, <-results)
	}
	return errors.Join(err, s.Shutdown())
}

func repeatTicks(db *gorm.DB, job Job) error {
	var done []int64
	err := db.Model(&Reminder{}).Distinct().Pluck("tick", &done).Error
	for _, tick := range done {
		err = errors.Join(err, OncePerTick(context.Background(), db, jobName, time.Unix(tick, 0), job))
	}
	return err
}
