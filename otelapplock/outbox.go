package otelapplock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/outbox"
)

// InstrumentOutbox makes a trace continue from [outbox.Add] to the delivery, and records metrics,
// for every outbox table that is used through db. Call it once at start-up, before a relay runs.
//
// The trace travels in the headers traceparent and tracestate, so Add then needs a table that
// [outbox.Migrate] has upgraded.
//
// Each collection of metrics calls Backlog on the given tables, by default [outbox.DefaultTable].
// If two databases have a table of the same name, give each its own MeterProvider.
//
// Add gets a send span, and each attempt a process span. The metrics have the table as
// messaging.destination.name; topics are only on spans.
//
//   - messaging.client.sent.messages and messaging.client.operation.duration measure Add, even if
//     its transaction rolls back.
//   - messaging.client.consumed.messages and messaging.process.duration measure attempts. Those
//     with error.type failed.
//   - applock.outbox.dead_letters counts new dead letters.
//   - applock.outbox.delivery.latency compares the database's clock with the relay's.
//   - applock.outbox.backlog.size has the label applock.outbox.state, pending or dead.
//     applock.outbox.backlog.age is that of the oldest pending message.
func InstrumentOutbox(db *gorm.DB, config Config, tables ...outbox.Table) error {
	if err := gormx.CheckOpen(db); err != nil {
		return err
	}
	meter, tracer := config.instruments()
	o, err := newOutboxTelemetry(meter, tracer)
	if err == nil {
		err = db.Use(outbox.Hooks{Add: o.add, Deliver: o.deliver, Dead: o.dead})
	}
	if err == nil {
		err = observeBacklog(meter, db, tables)
	}
	if err != nil {
		return fmt.Errorf("otelapplock: instrumenting the outbox: %w", err)
	}
	return nil
}

type outboxTelemetry struct {
	tracer                       trace.Tracer
	sent, consumed, deadLetters  metric.Int64Counter
	sending, processing, latency metric.Float64Histogram
}

func newOutboxTelemetry(meter metric.Meter, tracer trace.Tracer) (*outboxTelemetry, error) {
	o := &outboxTelemetry{tracer: tracer}
	messages, seconds, bounds := metric.WithUnit("{message}"), metric.WithUnit("s"), metric.WithExplicitBucketBoundaries(buckets...)
	var errs [6]error
	o.sent, errs[0] = meter.Int64Counter("messaging.client.sent.messages", messages,
		metric.WithDescription("Messages given to Add, whether or not their transaction commits."))
	o.sending, errs[1] = meter.Float64Histogram("messaging.client.operation.duration", seconds, bounds,
		metric.WithDescription("Duration of a call to Add."))
	o.consumed, errs[2] = meter.Int64Counter("messaging.client.consumed.messages", messages,
		metric.WithDescription("Attempts to deliver a message."))
	o.processing, errs[3] = meter.Float64Histogram("messaging.process.duration", seconds, bounds,
		metric.WithDescription("Duration of an attempt to deliver a message."))
	o.deadLetters, errs[4] = meter.Int64Counter("applock.outbox.dead_letters", messages,
		metric.WithDescription("Messages that became dead letters."))
	o.latency, errs[5] = meter.Float64Histogram("applock.outbox.delivery.latency", seconds, bounds,
		metric.WithDescription("Time from Add, or the end of the delay, to the end of the attempt that succeeded."))
	return o, errors.Join(errs[:]...)
}

func (o *outboxTelemetry) add(ctx context.Context, table outbox.Table, msgs []outbox.Message) (map[string]string, func(error)) {
	labels, began := operation("send", table), time.Now()
	about := []attribute.KeyValue{attribute.Int("messaging.batch.message_count", len(msgs))}
	if len(msgs) == 1 {
		about = messageAttributes(msgs[0])
	}
	ctx, span := o.tracer.Start(ctx, "send "+string(table), trace.WithSpanKind(trace.SpanKindProducer),
		trace.WithAttributes(labels...), trace.WithAttributes(about...))
	// Not the global propagator: by default it does nothing, and it may add a client's baggage.
	headers := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, headers)
	return headers, func(err error) {
		result := metric.WithAttributes(withErrorType(err, labels...)...)
		ctx := context.WithoutCancel(ctx)
		o.sent.Add(ctx, int64(len(msgs)), result)
		o.sending.Record(ctx, time.Since(began).Seconds(), result)
		endSpan(span, err)
	}
}

func (o *outboxTelemetry) deliver(ctx context.Context, table outbox.Table, m outbox.Message) (context.Context, func(error)) {
	labels, began, delivery := operation("process", table), time.Now(), outbox.DeliveryOf(ctx)
	options := []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(labels...),
		trace.WithAttributes(messageAttributes(m)...), trace.WithAttributes(attribute.Int("applock.outbox.attempt", delivery.Attempt))}
	// The parent is the span of Add or none, and never one that the relay was started under.
	ctx = propagation.TraceContext{}.Extract(trace.ContextWithSpanContext(ctx, trace.SpanContext{}), propagation.MapCarrier(delivery.Headers))
	if link := trace.LinkFromContext(ctx); link.SpanContext.IsValid() {
		options = append(options, trace.WithLinks(link))
	}
	ctx, span := o.tracer.Start(ctx, "process "+string(table), options...)
	// The oldest SDK drops what is recorded under a context that has ended.
	lasting := context.WithoutCancel(ctx)
	return ctx, func(err error) {
		result := metric.WithAttributes(withErrorType(err, labels...)...)
		o.consumed.Add(lasting, 1, result)
		o.processing.Record(lasting, time.Since(began).Seconds(), result)
		if err == nil {
			o.latency.Record(lasting, max(time.Since(delivery.Added), 0).Seconds(), metric.WithAttributes(destination(table)))
		}
		endSpan(span, err)
	}
}

func (o *outboxTelemetry) dead(ctx context.Context, table outbox.Table, _ string) {
	o.deadLetters.Add(context.WithoutCancel(ctx), 1, metric.WithAttributes(destination(table)))
}

func endSpan(span trace.Span, err error) {
	if err != nil {
		span.SetAttributes(withErrorType(err)...)
		span.SetStatus(codes.Error, clip(err.Error(), maxErrorBytes))
	}
	span.End()
}

func destination(table outbox.Table) attribute.KeyValue {
	return attribute.String("messaging.destination.name", string(table))
}

// operation returns the labels that OpenTelemetry's conventions for messaging require.
func operation(name string, table outbox.Table) []attribute.KeyValue {
	return []attribute.KeyValue{attribute.String("messaging.system", "applock"), destination(table),
		attribute.String("messaging.operation.name", name), attribute.String("messaging.operation.type", name)}
}

// messageAttributes are for spans only, as they are the user's text.
func messageAttributes(m outbox.Message) []attribute.KeyValue {
	about := []attribute.KeyValue{attribute.String("applock.outbox.topic", m.Topic), attribute.Int("messaging.message.body.size", len(m.Payload))}
	if m.ID != "" {
		about = append(about, attribute.String("messaging.message.id", m.ID))
	}
	return about
}
