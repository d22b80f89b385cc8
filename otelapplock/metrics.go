package otelapplock

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/gorm-applock/applock"
)

// buckets run from an uncontended lock to a forgotten transaction. The SDK's own are meant
// for milliseconds, and would put every wait under 5 s together.
var buckets = []float64{0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300}

type metrics struct {
	wait, age                         metric.Float64Histogram
	acquisitions, retries, violations metric.Int64Counter
	reports                           metric.Int64Counter
	reportedNames                     metric.Int64Histogram
	waiters                           metric.Int64UpDownCounter

	mu sync.Mutex
	// open has the time of each open transaction's first grant, by holder.
	open map[uint64]time.Time
}

func newMetrics(meter metric.Meter) (*metrics, error) {
	m := &metrics{open: map[uint64]time.Time{}}
	seconds, bounds := metric.WithUnit("s"), metric.WithExplicitBucketBoundaries(buckets...)
	var errs [9]error
	m.wait, errs[0] = meter.Float64Histogram("applock.wait.duration", seconds, bounds,
		metric.WithDescription("Time from a lock request to its outcome."))
	m.acquisitions, errs[1] = meter.Int64Counter("applock.acquisitions", metric.WithUnit("{request}"),
		metric.WithDescription("Lock requests, by outcome."))
	m.retries, errs[2] = meter.Int64Counter("applock.retries", metric.WithUnit("{retry}"),
		metric.WithDescription("Failed tries that another followed."))
	m.violations, errs[3] = meter.Int64Counter("applock.order.violations", metric.WithUnit("{request}"),
		metric.WithDescription("Requests that can deadlock: upgrades, and names below one already held."))
	m.waiters, errs[4] = meter.Int64UpDownCounter("applock.waiters", metric.WithUnit("{request}"),
		metric.WithDescription("Lock requests that have no outcome yet."))
	m.age, errs[5] = meter.Float64Histogram("applock.transaction.duration", seconds, bounds,
		metric.WithDescription("Time from a transaction's first lock to its end."))
	_, errs[6] = meter.Float64ObservableGauge("applock.transaction.oldest.age", seconds,
		metric.WithDescription("Time since the first lock of the oldest open transaction, or 0."),
		metric.WithFloat64Callback(func(_ context.Context, o metric.Float64Observer) error {
			o.Observe(m.oldest().Seconds())
			return nil
		}))
	m.reports, errs[7] = meter.Int64Counter("applock.reports", metric.WithUnit("{write}"),
		metric.WithDescription("Writes under ReportOnly, by what would have happened."))
	m.reportedNames, errs[8] = meter.Int64Histogram("applock.report.names", metric.WithUnit("{name}"),
		metric.WithExplicitBucketBoundaries(0, 1, 2, 5, 10, 100, 500, 1000, 10000),
		metric.WithDescription("Names that a write under ReportOnly would have locked."))
	return m, errors.Join(errs[:]...)
}

func (m *metrics) record(ctx context.Context, e applock.Event) {
	switch e.Kind {
	case applock.EventWait:
		m.waiters.Add(ctx, 1, metric.WithAttributes(ownerOf(e)))
	case applock.EventResult:
		m.waiters.Add(ctx, -1, metric.WithAttributes(ownerOf(e)))
		labels := metric.WithAttributes(withErrorType(e.Err, ownerOf(e), outcomeOf(e))...)
		m.acquisitions.Add(ctx, 1, labels)
		m.wait.Record(ctx, e.Waited.Seconds(), labels)
	case applock.EventRetry:
		m.retries.Add(ctx, 1, metric.WithAttributes(ownerOf(e)))
	case applock.EventOrder:
		m.violations.Add(ctx, 1)
	case applock.EventReport:
		m.reports.Add(ctx, 1, metric.WithAttributes(verdictOf(e)))
		if e.Err == nil {
			m.reportedNames.Record(ctx, int64(len(e.Locks)))
		}
	case applock.EventHold:
		// A session lock is held for long on purpose, and would hide a leaked transaction.
		if !e.Session {
			m.mu.Lock()
			m.open[e.Holder] = time.Now()
			m.mu.Unlock()
		}
	case applock.EventEnd:
		if !e.Session {
			m.mu.Lock()
			delete(m.open, e.Holder)
			m.mu.Unlock()
			m.age.Record(ctx, e.Age.Seconds())
		}
	}
}

func (m *metrics) oldest() (age time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	for _, since := range m.open {
		age = max(age, now.Sub(since))
	}
	return age
}
