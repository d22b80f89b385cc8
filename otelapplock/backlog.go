package otelapplock

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/outbox"
)

// backlogTimeout keeps a silent database from holding up the process's other metrics.
const backlogTimeout = 5 * time.Second

func observeBacklog(meter metric.Meter, db *gorm.DB, tables []outbox.Table) error {
	if len(tables) == 0 {
		tables = []outbox.Table{outbox.DefaultTable}
	}
	size, sizeErr := meter.Int64ObservableGauge("applock.outbox.backlog.size", metric.WithUnit("{message}"),
		metric.WithDescription("Committed messages that are not delivered, by state."))
	age, ageErr := meter.Float64ObservableGauge("applock.outbox.backlog.age", metric.WithUnit("s"),
		metric.WithDescription("Age of the oldest pending message, or 0."))
	if err := errors.Join(sizeErr, ageErr); err != nil {
		return err
	}
	const state = attribute.Key("applock.outbox.state")
	_, err := meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		ctx, cancel := context.WithTimeout(ctx, backlogTimeout)
		defer cancel()
		for _, table := range tables {
			stats, err := table.Backlog(db.WithContext(ctx))
			if err != nil {
				otel.Handle(err) // returned, it would make the SDK export no metric at all
				continue
			}
			o.ObserveInt64(size, stats.Pending, metric.WithAttributes(destination(table), state.String("pending")))
			o.ObserveInt64(size, stats.Dead, metric.WithAttributes(destination(table), state.String("dead")))
			o.ObserveFloat64(age, stats.Age.Seconds(), metric.WithAttributes(destination(table)))
		}
		return nil
	}, size, age)
	return err
}
