package otelapplock

import (
	"context"
	"errors"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/gorm-applock/applock"
)

const maxResourceBytes = 256

// traceWait makes the span once the wait is over and dates it back, so that nothing is kept
// between events.
func traceWait(ctx context.Context, tracer trace.Tracer, e applock.Event) {
	end := time.Now()
	_, span := tracer.Start(ctx, "applock.wait", trace.WithTimestamp(end.Add(-e.Waited)))
	defer span.End(trace.WithTimestamp(end))
	if !span.IsRecording() {
		return
	}
	span.SetAttributes(withErrorType(e.Err, ownerOf(e), outcomeOf(e), attribute.Int("applock.count", len(e.Locks)))...)

	var about applock.Claim
	if len(e.Locks) > 0 {
		about = e.Locks[0]
	}
	var refusal *applock.Error
	if errors.As(e.Err, &refusal) {
		about = applock.Claim{Resource: refusal.Resource, Mode: refusal.Mode}
		span.SetAttributes(attribute.String("applock.stage", string(refusal.Stage)))
	}
	span.SetAttributes(attributesOf(about)...)
	if retried := e.Attempt > 0; e.Err != nil && !retried {
		span.SetStatus(codes.Error, string(e.Outcome))
	}
}

func attributesOf(c applock.Claim) []attribute.KeyValue {
	return []attribute.KeyValue{attribute.String("applock.resource", clip(c.Resource, maxResourceBytes)), attribute.String("applock.mode", c.Mode.String())}
}

// clip drops a split character, because exporters refuse invalid UTF-8.
func clip(text string, bytes int) string {
	return strings.ToValidUTF8(text[:min(len(text), bytes)], "")
}
