package otelapplock

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
)

const maxErrorBytes = 1024

// verdictOf says what would have happened to a reported write.
func verdictOf(e applock.Event) attribute.KeyValue {
	const verdict = attribute.Key("applock.verdict")
	switch {
	case e.Err == nil:
		return verdict.String("lock")
	case errors.Is(e.Err, applock.ErrUnsupported):
		return verdict.String("unsupported")
	case errors.Is(e.Err, applock.ErrTooManyLocks):
		return verdict.String("too_many_locks")
	default:
		return verdict.String("error")
	}
}

// traceReport leaves the status unset: the write ran, so its trace must not count as failed.
func traceReport(ctx context.Context, tracer trace.Tracer, e applock.Event) {
	_, span := tracer.Start(ctx, "applock.report")
	defer span.End()
	if !span.IsRecording() {
		return
	}
	_, place := gormx.CurrentStack().Caller()
	span.SetAttributes(verdictOf(e), attribute.String("applock.caller", place), attribute.Int("applock.count", len(e.Locks)))
	if len(e.Locks) > 0 {
		span.SetAttributes(attributesOf(e.Locks[0])...)
	}
	if e.Err != nil {
		span.SetAttributes(attribute.String("applock.error", clip(e.Err.Error(), maxErrorBytes)))
	}
}
