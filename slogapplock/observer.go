// Package slogapplock warns, through log/slog, of slow waits for applock's locks, long holds and
// order violations, each with the file and line of the code that asked for the lock. It also
// logs what writes under [applock.ReportOnly] would have locked.
//
// Each record has the attributes resource (the first name, up to 200 characters), count and caller.
// A slow wait adds waited, outcome and error. The two records of a long hold add held and the same
// holder.
//
// A report is "would lock", "would refuse", "would not lock" or "would risk a deadlock". A line's
// first write is logged at once, and later ones at most once an hour, with writes for their number
// and max_count for the most names that one had. The latest writes may never be logged, so take
// totals from a metric. A line that writes several models gets one record for each prefix of a name
// and each error; after 16, the rest share one. A risk of a deadlock is logged once for each pair
// of lines, which are caller and earlier.
package slogapplock

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
)

// Config sets the logger and the thresholds. The zero Config has the defaults.
type Config struct {
	// Logger gets the warnings. The default is slog.Default() at the time of each.
	Logger *slog.Logger
	// SlowWait is the shortest wait that gets a warning, whether or not the lock is granted. The
	// default is 1 s, and [applock.Forever] turns the warning off.
	SlowWait time.Duration
	// LongHold is how long a transaction may hold locks. Past it there is one warning at once,
	// and one when the transaction ends. Session locks are exempt. The default is 10 s, and
	// [applock.Forever] turns the warnings off.
	LongHold time.Duration
}

// Observer is an [applock.Observer] that writes to a log. Make one with [New]. It does not need to
// be closed.
type Observer struct {
	config  Config
	holds   sync.Map // Event.Holder to *hold
	reports reportCounts
	// foretold has the pairs of places whose risk of a deadlock has been logged.
	foretold sync.Map
}

// New returns an observer to pass to [applock.Observe]. A negative threshold other than
// [applock.Forever] is [applock.ErrInvalid].
func New(config Config) (*Observer, error) {
	if config.SlowWait < 0 && config.SlowWait != applock.Forever {
		return nil, fmt.Errorf("%w: Config.SlowWait (%s) is negative", applock.ErrInvalid, config.SlowWait)
	}
	if config.LongHold < 0 && config.LongHold != applock.Forever {
		return nil, fmt.Errorf("%w: Config.LongHold (%s) is negative", applock.ErrInvalid, config.LongHold)
	}
	config.SlowWait = cmp.Or(config.SlowWait, time.Second)
	config.LongHold = cmp.Or(config.LongHold, 10*time.Second)
	return &Observer{config: config}, nil
}

// Observe logs slow waits, long holds, order violations and reports. It implements
// [applock.Observer].
func (o *Observer) Observe(ctx context.Context, e applock.Event) {
	switch e.Kind {
	case applock.EventResult:
		if o.config.SlowWait != applock.Forever && e.Waited >= o.config.SlowWait {
			attrs := []slog.Attr{slog.Duration("waited", e.Waited), slog.String("outcome", string(e.Outcome))}
			if e.Err != nil {
				attrs = append(attrs, slog.Any("error", e.Err))
			}
			o.warn(ctx, "applock: slow wait", originOf(e), attrs...)
		}
	case applock.EventOrder:
		o.order(ctx, e)
	case applock.EventHold:
		if o.config.LongHold != applock.Forever && !e.Session {
			o.watch(ctx, e)
		}
	case applock.EventEnd:
		o.unwatch(ctx, e)
	case applock.EventReport:
		o.report(ctx, e)
	}
}

// origin is who asked for what.
type origin struct {
	stack    gormx.Stack
	resource string
	count    int
}

// originOf must run on the requesting goroutine.
func originOf(e applock.Event) origin {
	from := origin{stack: gormx.CurrentStack(), count: len(e.Locks)}
	if len(e.Locks) > 0 {
		from.resource = e.Locks[0].Resource
	}
	return from
}

func (o *Observer) handler() slog.Handler { return cmp.Or(o.config.Logger, slog.Default()).Handler() }

func (o *Observer) warn(ctx context.Context, message string, from origin, attrs ...slog.Attr) {
	o.log(ctx, slog.LevelWarn, message, from, attrs...)
}

// log builds the record itself, so that a handler's AddSource names the caller too.
func (o *Observer) log(ctx context.Context, level slog.Level, message string, from origin, attrs ...slog.Attr) {
	handler := o.handler()
	if !handler.Enabled(ctx, level) {
		return
	}
	pc, place := from.stack.Caller()
	record := slog.NewRecord(time.Now(), level, message, pc)
	record.AddAttrs(slog.String("caller", place), slog.String("resource", fmt.Sprintf("%.200s", from.resource)), slog.Int("count", from.count))
	record.AddAttrs(attrs...)
	_ = handler.Handle(ctx, record) // as in slog.Logger, there is nobody to tell
}
