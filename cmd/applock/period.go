package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
)

// unixTime selects the database's clock, in seconds, for each dialect.
var unixTime = map[string]string{
	"sqlserver": "SELECT DATEDIFF_BIG(second, CAST('19700101' AS datetime2), SYSUTCDATETIME())",
	"postgres":  "SELECT floor(extract(epoch FROM statement_timestamp()))::bigint",
	"sqlite":    "SELECT CAST(strftime('%s', 'now') AS INTEGER)",
	"mysql":     "SELECT UNIX_TIMESTAMP()",
}

func setPeriod(period *time.Duration) func(string) error {
	return func(text string) error {
		if err := setDuration(period)(text); err != nil || *period == 0 || *period%time.Second != 0 {
			return errors.New("write a period of whole seconds, such as 15m or 24h")
		}
		return nil
	}
}

// oncePer runs the job unless the present period is recorded. Beside the lock of once.Tick it holds
// the name itself, so that it never overlaps a run without -once-per.
func (r request) oncePer(period time.Duration, table once.Table, timeout time.Duration, j job) error {
	began := time.Now()
	now, err := r.prepareTick(table)
	if errors.Is(err, applock.ErrInvalid) {
		return err
	} else if err != nil {
		return exitError{exitRunFailure, err}
	}
	return r.await(timeout, func(db *gorm.DB, opts []applock.Option, answered func()) (bool, error) {
		var outcome error
		ran, err := table.Tick(db, r.name, now.Truncate(period), func(ctx context.Context) error {
			answered()
			outcome = r.hold(ctx, remaining(timeout, began), j)
			return outcome
		}, opts...)
		switch {
		case !ran && errors.Is(err, applock.ErrTimeout):
			// Only a try tells a busy name from a silent server.
			return false, r.probe(db, applock.Name("cron", r.name))
		case !ran || err == nil:
			return err == nil, err
		case outcome == nil:
			return true, exitError{exitLost, fmt.Errorf("the command succeeded, but its period may not be recorded: %w", err)}
		case errors.Is(err, applock.ErrLockLost):
			return true, exitError{exitLost, err}
		default:
			return true, outcome
		}
	})
}

// prepareTick reads the database's clock, and creates the table if it is missing.
func (r request) prepareTick(table once.Table) (time.Time, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	db := r.db.WithContext(ctx)
	var seconds int64
	if err := db.Raw(unixTime[db.Name()]).Scan(&seconds).Error; err != nil {
		return time.Time{}, fmt.Errorf("read the database's clock: %w", err)
	}
	return time.Unix(seconds, 0), table.Migrate(db)
}

// probe returns an error if the server does not say whether name is free.
func (r request) probe(db *gorm.DB, name string) error {
	held, granted, err := applock.TryLockSession(db, name, r.opts...)
	if granted {
		return held.Release()
	}
	return err
}
