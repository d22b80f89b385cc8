// Package otelapplock reports what applock's locks do as OpenTelemetry metrics, with a span
// for each wait and each report. Lock names never become metric labels, so the number of series
// is fixed. [InstrumentOutbox] does the same for the outbox.
//
// # Metrics
//
//	applock.wait.duration            histogram, s      owner, outcome, error
//	applock.acquisitions             counter           owner, outcome, error
//	applock.waiters                  up-down counter   owner
//	applock.retries                  counter           owner
//	applock.order.violations         counter
//	applock.transaction.duration     histogram, s
//	applock.transaction.oldest.age   gauge, s
//	applock.reports                  counter           verdict
//	applock.report.names             histogram
//
// A request counts once, however many names it has, and each retry is a request. The two
// transaction metrics leave out session locks. Time buckets run from 0.5 ms to 5 minutes. The
// labels are:
//
//   - applock.owner: transaction or session;
//   - applock.outcome: an [applock.Outcome];
//   - error.type, only on a failure: timeout, canceled, deadlock, lock_lost, stale_snapshot,
//     lock_order, too_many_locks, unsupported, invalid, no_transaction, or the error's Go type;
//   - applock.verdict: lock, unsupported, too_many_locks or error.
//
// # Spans
//
// An applock.wait span covers only the wait. A refusal sets its status to Error, unless the request
// is tried again. It has the labels above, and applock.resource and applock.mode for the name that
// was refused or else the first, applock.count for the number of names, and after a refusal
// applock.stage.
//
// Each write under [applock.ReportOnly] adds an applock.report span, with applock.caller for its
// file and line, applock.verdict, applock.count, the first name, and applock.error if it would have
// been refused. Sampling can drop a rare refusal, so check the counter too.
package otelapplock

import (
	"context"
	"fmt"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/gorm-applock/applock"
)

const scope = "github.com/gorm-applock/applock/otelapplock"

// Config says where the telemetry goes. The zero Config uses the global providers.
type Config struct {
	// MeterProvider gets the metrics. The default is otel.GetMeterProvider().
	MeterProvider metric.MeterProvider
	// TracerProvider gets the spans. The default is otel.GetTracerProvider().
	TracerProvider trace.TracerProvider
}

func (c Config) instruments() (metric.Meter, trace.Tracer) {
	if c.MeterProvider == nil {
		c.MeterProvider = otel.GetMeterProvider()
	}
	if c.TracerProvider == nil {
		c.TracerProvider = otel.GetTracerProvider()
	}
	return c.MeterProvider.Meter(scope), c.TracerProvider.Tracer(scope)
}

// Observer is an [applock.Observer] that records metrics and spans. Make one with [New].
type Observer struct {
	metrics *metrics
	tracer  trace.Tracer
}

// New returns an observer to pass to [applock.Observe]. It lasts as long as its MeterProvider. Use
// one for all the databases of a provider, because two would overwrite each other's gauge.
func New(config Config) (*Observer, error) {
	meter, tracer := config.instruments()
	m, err := newMetrics(meter)
	if err != nil {
		return nil, fmt.Errorf("otelapplock: creating the instruments: %w", err)
	}
	return &Observer{metrics: m, tracer: tracer}, nil
}

// Observe records e in the metrics, and adds a span for a finished wait or a report. It implements
// [applock.Observer].
func (o *Observer) Observe(ctx context.Context, e applock.Event) {
	o.metrics.record(context.WithoutCancel(ctx), e) // or the oldest SDK would not count a canceled request
	switch e.Kind {
	case applock.EventResult:
		traceWait(ctx, o.tracer, e)
	case applock.EventReport:
		traceReport(ctx, o.tracer, e)
	}
}

func ownerOf(e applock.Event) attribute.KeyValue {
	if e.Session {
		return attribute.String("applock.owner", "session")
	}
	return attribute.String("applock.owner", "transaction")
}

func outcomeOf(e applock.Event) attribute.KeyValue {
	return attribute.String("applock.outcome", string(e.Outcome))
}
