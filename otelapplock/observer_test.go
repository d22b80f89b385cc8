package otelapplock_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/otelapplock"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

const (
	oldest  = "applock.transaction.oldest.age{}"
	ended   = "applock.transaction.duration{}"
	waiters = "applock.waiters{transaction}"
)

func nothing(*gorm.DB) error { return nil }

type fixture struct {
	db     *gorm.DB
	reader *sdkmetric.ManualReader
	spans  *tracetest.SpanRecorder
	config otelapplock.Config
}

func newProviders() *fixture {
	f := &fixture{reader: sdkmetric.NewManualReader(), spans: tracetest.NewSpanRecorder()}
	f.config.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(f.reader))
	f.config.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(f.spans))
	return f
}

func observed(t *testing.T, engine testdb.Engine, config otelapplock.Config) *gorm.DB {
	t.Helper()
	observer, err := otelapplock.New(config)
	require.NoError(t, err)
	db := testdb.New(t, engine).Open(t)
	require.NoError(t, db.Use(applock.New(applock.Observe(observer))))
	return db
}

func newFixture(t *testing.T, engine testdb.Engine) *fixture {
	t.Helper()
	t.Parallel()
	f := newProviders()
	f.db = observed(t, engine, f.config)
	return f
}

// collect gives every series by "name{label values}". A histogram gives its count there, and
// its sum under a suffix.
func (f *fixture) collect(t *testing.T) map[string]float64 {
	t.Helper()
	var data metricdata.ResourceMetrics
	require.NoError(t, f.reader.Collect(t.Context(), &data))
	series := map[string]float64{}
	for _, scope := range data.ScopeMetrics {
		for _, m := range scope.Metrics {
			key := func(set attribute.Set) string {
				var values []string
				for _, label := range set.ToSlice() {
					values = append(values, label.Value.AsString())
				}
				return m.Name + "{" + strings.Join(values, ",") + "}"
			}
			switch points := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, p := range points.DataPoints {
					series[key(p.Attributes)] = float64(p.Value)
				}
			case metricdata.Gauge[int64]:
				for _, p := range points.DataPoints {
					series[key(p.Attributes)] = float64(p.Value)
				}
			case metricdata.Gauge[float64]:
				for _, p := range points.DataPoints {
					series[key(p.Attributes)] = p.Value
				}
			case metricdata.Histogram[int64]:
				for _, p := range points.DataPoints {
					series[key(p.Attributes)], series[key(p.Attributes)+".sum"] = float64(p.Count), float64(p.Sum)
				}
			case metricdata.Histogram[float64]:
				for _, p := range points.DataPoints {
					series[key(p.Attributes)], series[key(p.Attributes)+".sum"] = float64(p.Count), p.Sum
					assert.Less(t, p.Bounds[0], 0.001, "buckets must suit seconds")
				}
			}
		}
	}
	return series
}

type onWait func()

func (fn onWait) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventWait {
		fn()
	}
}

func TestContention(t *testing.T) {
	f := newFixture(t, testdb.SQLite)
	var waiting []float64
	began := time.Now()
	require.NoError(t, applock.WithAppLock(f.db, "a", func(*gorm.DB) error {
		err := applock.WithAppLock(f.db, "a", nothing, applock.Timeout(20*time.Millisecond), applock.Retry(1),
			applock.Observe(onWait(func() { waiting = append(waiting, f.collect(t)[waiters]) })))
		require.ErrorIs(t, err, applock.ErrTimeout)
		return nil
	}))
	assert.Equal(t, []float64{1, 1}, waiting)

	series, elapsed := f.collect(t), time.Since(began).Seconds()
	assert.Subset(t, series, map[string]float64{
		"applock.acquisitions{granted,transaction}":          1,
		"applock.acquisitions{timeout,transaction,timeout}":  2,
		"applock.wait.duration{timeout,transaction,timeout}": 2,
		"applock.retries{transaction}":                       1,
		waiters:                                              0,
		ended:                                                1,
		oldest:                                               0,
	})
	for _, sum := range []string{"applock.wait.duration{timeout,transaction,timeout}.sum", ended + ".sum"} {
		assert.Greater(t, series[sum], 0.03, sum)
		assert.Less(t, series[sum], elapsed, sum)
	}
}

func TestOrderViolation(t *testing.T) {
	f := newFixture(t, testdb.SQLite)
	require.NoError(t, applock.WithAppLock(f.db, "b", func(tx *gorm.DB) error {
		return errors.Join(applock.Acquire(tx, []string{"c"}), applock.Acquire(tx, []string{"a"}))
	}))
	assert.Subset(t, f.collect(t), map[string]float64{"applock.order.violations{}": 1, ended: 1})
}

func TestOldestOpenTransaction(t *testing.T) {
	f := newFixture(t, testdb.Postgres)
	require.NoError(t, applock.WithAppLock(f.db, "old", func(*gorm.DB) error {
		granted := time.Now()
		return applock.WithAppLock(f.db, "young", func(*gorm.DB) error {
			atLeast := time.Since(granted).Seconds()
			assert.GreaterOrEqual(t, f.collect(t)[oldest], atLeast)
			return nil
		})
	}))
	assert.Subset(t, f.collect(t), map[string]float64{oldest: 0, ended: 2})
}

func TestSessionLockIsNoTransaction(t *testing.T) {
	f := newFixture(t, testdb.Postgres)
	require.NoError(t, applock.WithSessionLock(f.db, "nightly", func(context.Context) error {
		assert.Subset(t, f.collect(t), map[string]float64{oldest: 0, "applock.acquisitions{granted,session}": 1})
		return nil
	}))
	assert.NotContains(t, f.collect(t), ended)
}

func TestNamesAddNoSeries(t *testing.T) {
	f := newFixture(t, testdb.SQLite)
	require.NoError(t, applock.WithAppLock(f.db, "first", nothing))
	want := len(f.collect(t))
	for i := range 50 {
		require.NoError(t, applock.WithAppLock(f.db, fmt.Sprintf("kind%d:%d", i, i), nothing))
	}
	assert.Len(t, f.collect(t), want)
}

func TestSpan(t *testing.T) {
	f := newFixture(t, testdb.Postgres)
	long := strings.Repeat("語", 1000)
	ctx, parent := f.config.TracerProvider.Tracer("test").Start(t.Context(), "request")
	defer parent.End()
	require.NoError(t, applock.WithAppLock(f.db, long, func(*gorm.DB) error {
		err := applock.WithAppLocks(f.db.WithContext(ctx), []string{"free", long}, nothing, applock.Timeout(50*time.Millisecond))
		require.ErrorIs(t, err, applock.ErrTimeout)
		return nil
	}))

	spans := f.spans.Ended()
	require.Len(t, spans, 2)
	granted, refused := spans[0], spans[1]
	assert.Equal(t, codes.Unset, granted.Status().Code)
	assert.Equal(t, "applock.wait", refused.Name())
	assert.Equal(t, parent.SpanContext(), refused.Parent())
	assert.Equal(t, sdktrace.Status{Code: codes.Error, Description: "timeout"}, refused.Status())
	assert.Greater(t, refused.EndTime().Sub(refused.StartTime()), 40*time.Millisecond)
	assert.Subset(t, granted.Attributes(), []attribute.KeyValue{
		attribute.String("applock.resource", strings.Repeat("語", 85)),
		attribute.String("applock.mode", "Exclusive"),
		attribute.String("applock.owner", "transaction"),
	})
	assert.Subset(t, refused.Attributes(), []attribute.KeyValue{
		attribute.String("applock.outcome", "timeout"),
		attribute.String("error.type", "timeout"),
		attribute.String("applock.stage", "server"),
		attribute.Int("applock.count", 2),
	})
}

func TestGlobalProviders(t *testing.T) {
	f := newProviders()
	otel.SetMeterProvider(f.config.MeterProvider)
	otel.SetTracerProvider(f.config.TracerProvider)
	require.NoError(t, applock.WithAppLock(observed(t, testdb.SQLite, otelapplock.Config{}), "a", nothing))
	assert.Contains(t, f.collect(t), ended)
	assert.Len(t, f.spans.Ended(), 1)
}

type (
	brokenProvider struct{ noop.MeterProvider }
	brokenMeter    struct{ noop.Meter }
)

func (brokenProvider) Meter(string, ...metric.MeterOption) metric.Meter { return brokenMeter{} }

func (brokenMeter) Int64Counter(string, ...metric.Int64CounterOption) (metric.Int64Counter, error) {
	return nil, assert.AnError
}

func TestRefusedInstrument(t *testing.T) {
	_, err := otelapplock.New(otelapplock.Config{MeterProvider: brokenProvider{}})
	require.ErrorIs(t, err, assert.AnError)
}

func TestRefusalThatIsRetriedIsNoError(t *testing.T) {
	f := newFixture(t, testdb.Postgres)
	refusals := 0
	refuse := applock.Intercept(func(context.Context, []applock.Claim) error {
		refusals++
		if refusals > 3 {
			return nil
		}
		return applock.ErrTimeout
	})
	require.ErrorIs(t, applock.WithAppLock(f.db, "a", nothing, refuse, applock.Retry(1)), applock.ErrTimeout)
	require.NoError(t, applock.Lead(f.db, "a", func(context.Context) error { return nil }, refuse))
	var statuses []codes.Code
	for _, span := range f.spans.Ended() {
		statuses = append(statuses, span.Status().Code)
	}
	assert.Equal(t, []codes.Code{codes.Unset, codes.Error, codes.Unset, codes.Unset}, statuses)
	assert.Contains(t, f.spans.Ended()[0].Attributes(), attribute.String("error.type", "timeout"))
}
