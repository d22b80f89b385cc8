package otelapplock_test

import (
	"context"
	"fmt"
	"io/fs"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/otelapplock"
	"github.com/gorm-applock/applock/outbox"
)

func instrumented(t *testing.T, d *testdb.Database, tables ...outbox.Table) *fixture {
	f := newProviders()
	f.db = d.Open(t)
	require.NoError(t, outbox.Migrate(f.db))
	require.NoError(t, otelapplock.InstrumentOutbox(f.db, f.config, tables...))
	return f
}

func add(ctx context.Context, t *testing.T, db *gorm.DB, msgs ...outbox.Message) {
	require.NoError(t, db.WithContext(ctx).Transaction(func(tx *gorm.DB) error { return outbox.Add(tx, msgs...) }))
}

// drain runs a relay until nothing is pending.
func (f *fixture) drain(ctx context.Context, t *testing.T, deliver func(context.Context, outbox.Message) error) {
	ctx, stop := context.WithCancel(ctx)
	done := make(chan error, 1)
	go func() {
		done <- outbox.NewRelay(f.db, deliver, outbox.PollInterval(10*time.Millisecond), outbox.Backoff(1, 1)).Run(ctx)
	}()
	assert.Eventually(t, func() bool {
		stats, err := outbox.Backlog(f.db)
		return err == nil && stats.Pending == 0
	}, 30*time.Second, 10*time.Millisecond)
	stop()
	require.NoError(t, <-done)
}

func TestTraceContinuesToTheDelivery(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		writer, relay := instrumented(t, d), instrumented(t, d)
		ctx, request := writer.config.TracerProvider.Tracer("test").Start(t.Context(), "request")
		add(ctx, t, writer.db, outbox.Message{ID: "traced", Topic: "charge", Key: "k"})
		add(ctx, t, d.Open(t), outbox.Message{ID: "plain", Key: "k"})

		var inHandler []trace.SpanContext
		ctx, _ = relay.config.TracerProvider.Tracer("test").Start(t.Context(), "main")
		relay.drain(ctx, t, func(ctx context.Context, _ outbox.Message) error {
			if inHandler = append(inHandler, trace.SpanContextFromContext(ctx)); len(inHandler) == 1 {
				return fmt.Errorf("charge: %w", context.DeadlineExceeded)
			}
			return nil
		})

		require.Len(t, writer.spans.Ended(), 1)
		send, attempts := writer.spans.Ended()[0], relay.spans.Ended()
		assert.Equal(t, "send applock_outbox", send.Name())
		assert.Equal(t, trace.SpanKindProducer, send.SpanKind())
		assert.Equal(t, request.SpanContext(), send.Parent())
		require.Len(t, attempts, 3)
		for i, span := range attempts[:2] {
			assert.Equal(t, "process applock_outbox", span.Name())
			assert.Equal(t, trace.SpanKindConsumer, span.SpanKind())
			assert.Equal(t, send.SpanContext().WithRemote(true), span.Parent())
			assert.Equal(t, []sdktrace.Link{{SpanContext: span.Parent()}}, span.Links())
			assert.Equal(t, span.SpanContext(), inHandler[i])
			assert.Subset(t, span.Attributes(), []attribute.KeyValue{attribute.String("messaging.message.id", "traced"),
				attribute.String("applock.outbox.topic", "charge"), attribute.Int("applock.outbox.attempt", i+1)})
		}
		assert.Equal(t, codes.Error, attempts[0].Status().Code)
		assert.Contains(t, attempts[0].Attributes(), attribute.String("error.type", "timeout"))
		assert.Equal(t, codes.Unset, attempts[1].Status().Code)
		assert.False(t, attempts[2].Parent().IsValid(), "a message without a trace starts its own")
	})
}

func TestOutboxMetrics(t *testing.T) {
	f := instrumented(t, testdb.New(t, testdb.SQLite), "missing", outbox.DefaultTable)
	add(t.Context(), t, f.db, outbox.Message{Topic: "bad"}, outbox.Message{Topic: "a"}, outbox.Message{Topic: "b"})
	require.NoError(t, f.db.Exec("UPDATE applock_outbox SET created_at = created_at - 3600000").Error)
	series := f.collect(t)
	assert.Subset(t, series, map[string]float64{
		"applock.outbox.backlog.size{pending,applock_outbox}":                   3,
		"messaging.client.sent.messages{applock_outbox,send,send,applock}":      3,
		"messaging.client.operation.duration{applock_outbox,send,send,applock}": 1,
	})
	assert.InDelta(t, 3600, series["applock.outbox.backlog.age{applock_outbox}"], 60)

	f.drain(t.Context(), t, func(_ context.Context, m outbox.Message) error {
		if m.Topic == "bad" {
			return outbox.Permanent(&fs.PathError{})
		}
		return nil
	})
	series = f.collect(t)
	assert.Subset(t, series, map[string]float64{
		"messaging.client.consumed.messages{applock_outbox,process,process,applock}":               2,
		"messaging.client.consumed.messages{*fs.PathError,applock_outbox,process,process,applock}": 1,
		"messaging.process.duration{applock_outbox,process,process,applock}":                       2,
		"applock.outbox.dead_letters{applock_outbox}":                                              1,
		"applock.outbox.delivery.latency{applock_outbox}":                                          2,
		"applock.outbox.backlog.size{pending,applock_outbox}":                                      0,
		"applock.outbox.backlog.size{dead,applock_outbox}":                                         1,
		"applock.outbox.backlog.age{applock_outbox}":                                               0,
	})
	assert.InDelta(t, 7200, series["applock.outbox.delivery.latency{applock_outbox}.sum"], 120)
}

func TestInstrumentOutboxRefuses(t *testing.T) {
	f := instrumented(t, testdb.New(t, testdb.SQLite))
	require.ErrorIs(t, otelapplock.InstrumentOutbox(f.db, f.config), gorm.ErrRegistered)
	require.ErrorIs(t, otelapplock.InstrumentOutbox(nil, f.config), applock.ErrInvalid)
	require.ErrorIs(t, otelapplock.InstrumentOutbox(f.db, otelapplock.Config{MeterProvider: brokenProvider{}}), assert.AnError)
}
