package main

import (
	"context"
	"time"

	"github.com/go-co-op/gocron/v2"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/once"
)

// Job does the work of one tick. It must stop when its context ends, and be safe to start again.
type Job func(ctx context.Context, tick time.Time) error

// Schedule has every replica start job at the times of crontab, and one of them run it. Those times
// must be multiples of unit, such as time.Minute, and clocks must agree within half of it.
func Schedule(s gocron.Scheduler, db *gorm.DB, name, crontab string, unit time.Duration, job Job, opts ...gocron.JobOption) error {
	task := gocron.NewTask(func(ctx context.Context) error {
		return OncePerTick(ctx, db, name, time.Now().Round(unit), job)
	})
	_, err := s.NewJob(gocron.CronJob(crontab, unit < time.Minute), task, append(opts, gocron.WithName(name))...)
	return err
}

// OncePerTick runs job on one replica. The others wait, and take over if that one fails or dies.
// Call once.Migrate at start-up.
func OncePerTick(ctx context.Context, db *gorm.DB, name string, tick time.Time, job Job) error {
	_, err := once.Tick(db.WithContext(ctx), name, tick, func(ctx context.Context) error {
		return job(ctx, tick) // ctx ends if the lock is lost
	})
	return err
}
