package main

import (
	"context"
	"time"

	"github.com/go-co-op/gocron/v2"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// Run records that a job has finished for one tick. The lock keeps two replicas from working at
// once; only this row keeps a late one from working again.
type Run struct {
	Job  string `gorm:"primaryKey;size:100"`
	Tick int64  `gorm:"primaryKey;autoIncrement:false"` // Unix time
}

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
func OncePerTick(ctx context.Context, db *gorm.DB, name string, tick time.Time, job Job) error {
	run := Run{Job: name, Tick: tick.Unix()}
	return applock.WithSessionLock(db.WithContext(ctx), applock.Name("cron", name), func(ctx context.Context) error {
		db := db.WithContext(ctx) // ctx ends if the lock is lost
		var finished int64
		if err := db.Model(&Run{}).Where(&run).Count(&finished).Error; err != nil || finished > 0 {
			return err
		}
		if err := job(ctx, tick); err != nil {
			return err
		}
		return db.Create(&run).Error
	}, applock.Timeout(applock.Forever))
}
