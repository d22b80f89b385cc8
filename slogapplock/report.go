package slogapplock

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/lock"
)

const (
	reportInterval = time.Hour
	// maxSubjects bounds memory and the log where names start with a value, or errors contain one.
	maxSubjects = 16
)

// order logs each violation of the order, but one that is only foretold once for each pair of places.
func (o *Observer) order(ctx context.Context, e applock.Event) {
	var forecast *lock.ForecastError
	if !errors.As(e.Err, &forecast) {
		o.warn(ctx, "applock: order violation", originOf(e), slog.Any("error", e.Err))
		return
	}
	_, logged := o.foretold.LoadOrStore([2]string{forecast.Place, forecast.Earlier}, true)
	if !logged {
		o.warn(ctx, "applock: would risk a deadlock", originOf(e), slog.String("earlier", forecast.Earlier), slog.Any("error", e.Err))
	}
}

// report logs a line's first write, and then one in each interval that sums up those between.
func (o *Observer) report(ctx context.Context, e applock.Event) {
	level, message := slog.LevelInfo, "applock: would lock"
	if errors.Is(e.Err, lock.ErrBypass) {
		level, message = slog.LevelWarn, "applock: would not lock"
	} else if e.Err != nil {
		level, message = slog.LevelWarn, "applock: would refuse"
	}
	if !o.handler().Enabled(ctx, level) {
		return
	}
	from := originOf(e)
	_, place := from.stack.Caller()
	subject, _, _ := strings.Cut(from.resource, ":")
	if e.Err != nil {
		subject = e.Err.Error()
	}
	sum, due := o.reports.add(reportSource{place, level}, fmt.Sprintf("%.200s", subject), from.count)
	if !due {
		return
	}
	attrs := []slog.Attr{slog.Int("writes", sum.writes), slog.Int("max_count", sum.maxCount)}
	if e.Err != nil {
		attrs = append(attrs, slog.Any("error", e.Err))
	} else if len(e.Locks) > 0 {
		attrs = append(attrs, slog.String("mode", e.Locks[0].Mode.String()))
	}
	o.log(ctx, level, message, from, attrs...)
}

// reportCounts has the writes that are not logged yet. One line may write several models, so
// they are counted by subject: the first segment of the first name, or the error.
type reportCounts struct {
	mu      sync.Mutex
	sources map[reportSource]map[string]reportCount
}

type reportSource struct {
	place string
	level slog.Level
}

type reportCount struct {
	writes, maxCount int
	next             time.Time
}

// add counts a write of count names. If a record is due, it starts a new count.
func (c *reportCounts) add(source reportSource, subject string, count int) (sum reportCount, due bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sources == nil {
		c.sources = map[reportSource]map[string]reportCount{}
	}
	subjects := c.sources[source]
	if subjects == nil {
		subjects = map[string]reportCount{}
		c.sources[source] = subjects
	}
	if _, known := subjects[subject]; !known && len(subjects) >= maxSubjects {
		subject = ""
	}
	sum = subjects[subject]
	sum.writes, sum.maxCount = sum.writes+1, max(sum.maxCount, count)
	if now := time.Now(); !now.Before(sum.next) {
		subjects[subject] = reportCount{next: now.Add(reportInterval)}
		return sum, true
	}
	subjects[subject] = sum
	return sum, false
}
