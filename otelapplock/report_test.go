package otelapplock_test

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/otelapplock"
)

type line struct{ ID, InvoiceID int }

func (line) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{InvoiceID}"}} }

// here checks a write, and returns its line as the span's attribute.
func here(t *testing.T, write *gorm.DB) attribute.KeyValue {
	t.Helper()
	require.NoError(t, write.Error)
	_, file, number, _ := runtime.Caller(1)
	return attribute.String("applock.caller", fmt.Sprintf("%s:%d", file, number))
}

func TestReportsNameTheLineOfTheWrite(t *testing.T) {
	f := newProviders()
	observer, err := otelapplock.New(f.config)
	require.NoError(t, err)
	db := testdb.New(t, testdb.SQLite).Open(t)
	require.NoError(t, db.Use(applock.New(applock.ReportOnly(), applock.Observe(observer))))
	require.NoError(t, db.AutoMigrate(&line{}))

	locks := here(t, db.Create([]line{{1, 7}, {2, 8}}))
	refused := here(t, db.Model(&line{ID: 1}).Update("invoice_id", gorm.Expr("invoice_id + 1")))

	spans := f.spans.Ended()
	require.Len(t, spans, 2)
	assert.Subset(t, spans[0].Attributes(), []attribute.KeyValue{locks, attribute.String("applock.verdict", "lock"),
		attribute.String("applock.resource", "invoice:7"), attribute.Int("applock.count", 2)})
	assert.Subset(t, spans[1].Attributes(), []attribute.KeyValue{refused, attribute.String("applock.verdict", "unsupported")})
}

func TestReportsAreCountedByVerdictAlone(t *testing.T) {
	f := newProviders()
	observer, err := otelapplock.New(f.config)
	require.NoError(t, err)
	for i := range 3 {
		observer.Observe(t.Context(), applock.Event{Kind: applock.EventReport, Locks: []applock.Claim{{Resource: applock.Name("a", i)}, {Resource: "b"}}})
	}
	for _, cause := range []error{applock.ErrUnsupported, applock.ErrTooManyLocks, assert.AnError} {
		observer.Observe(t.Context(), applock.Event{Kind: applock.EventReport, Err: fmt.Errorf("model line: %w", cause)})
	}
	assert.Equal(t, map[string]float64{
		"applock.reports{lock}": 3, "applock.reports{unsupported}": 1, "applock.reports{too_many_locks}": 1, "applock.reports{error}": 1,
		"applock.report.names{}": 3, "applock.report.names{}.sum": 6, oldest: 0,
	}, f.collect(t))

	last := f.spans.Ended()[5]
	assert.Equal(t, "applock.report", last.Name())
	assert.Equal(t, codes.Unset, last.Status().Code)
	assert.Contains(t, last.Attributes(), attribute.String("applock.error", "model line: "+assert.AnError.Error()))
}
