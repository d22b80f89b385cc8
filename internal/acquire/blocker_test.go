package acquire_test

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

// captureTimer repeats a holder's capture of its stack, from the same call, and times it.
type captureTimer struct{ spent time.Duration }

func (c *captureTimer) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventHold {
		began := time.Now()
		acquire.CaptureStack()
		c.spent += time.Since(began)
	}
}

// BenchmarkNoteHolder reports the share of an uncontended lock that lets a timeout name its holder.
func BenchmarkNoteHolder(b *testing.B) {
	for _, e := range []testdb.Engine{testdb.SQLite, testdb.Postgres, testdb.MySQL} {
		b.Run(string(e), func(b *testing.B) {
			db, timer := testdb.New(b, e).Open(b), &captureTimer{}
			require.NoError(b, db.Use(applock.New(applock.Observe(timer))))
			for b.Loop() {
				require.NoError(b, applock.WithAppLock(db, "a", func(*gorm.DB) error { return nil }))
			}
			b.ReportMetric(float64(timer.spent)/float64(b.N), "ns/capture")
			b.ReportMetric(100*float64(timer.spent)/float64(b.Elapsed()-timer.spent), "%-of-lock")
		})
	}
}
