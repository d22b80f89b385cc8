package slogapplock_test

import (
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/slogapplock"
)

func newObserver(t *testing.T) (*slogapplock.Observer, warnings) {
	t.Helper()
	w := make(warnings, 100)
	observer, err := slogapplock.New(slogapplock.Config{Logger: slog.New(w)})
	require.NoError(t, err)
	return observer, w
}

func reportOf(names ...string) applock.Event {
	e := applock.Event{Kind: applock.EventReport}
	for _, name := range names {
		e.Locks = append(e.Locks, applock.Claim{Resource: name, Mode: applock.Shared})
	}
	return e
}

func TestReportsNameTheLineOfTheWrite(t *testing.T) {
	const locks, refuses = "applock: would lock", "applock: would refuse"
	observer, w := newObserver(t)
	db := testdb.New(t, testdb.SQLite).Open(t)
	require.NoError(t, db.Use(applock.New(applock.ReportOnly(), applock.Observe(observer))))
	require.NoError(t, db.AutoMigrate(&invoice{}))

	got := w.expect(t, locks, here(t, db.Create([]invoice{{ID: 1}, {ID: 2}}).Error))
	assert.Subset(t, got, map[string]string{"resource": "invoice:1", "count": "2", "mode": "Exclusive"})
	w.expect(t, locks, here(t, gorm.G[invoice](db).Create(t.Context(), &invoice{ID: 3})))
	got = w.expect(t, refuses, here(t, db.Model(&invoice{ID: 3}).Update("id", gorm.Expr("id + 1")).Error))
	assert.Contains(t, got["error"], "ID")
	for range 5 {
		require.NoError(t, db.Save(&invoice{ID: 1}).Error)
	}
	assert.Len(t, w, 1, "a line is logged once")
}

func TestReportsAreSummedUpHourly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		observer, w := newObserver(t)
		observer.Observe(t.Context(), reportOf("invoice:1"))
		require.Len(t, w, 1)
		assert.Subset(t, <-w, map[string]string{"resource": "invoice:1", "mode": "Shared", "writes": "1", "max_count": "1"})

		time.Sleep(time.Hour - 1) // on synctest's clock
		var writers sync.WaitGroup
		for i := range 50 {
			writers.Go(func() { observer.Observe(t.Context(), reportOf(applock.Name("invoice", i), "x", "y")) })
		}
		writers.Wait()
		assert.Empty(t, w)

		for _, want := range []map[string]string{{"writes": "51", "max_count": "3"}, {"writes": "1", "max_count": "1"}} {
			time.Sleep(time.Hour)
			observer.Observe(t.Context(), reportOf("invoice:2"))
			require.Len(t, w, 1)
			assert.Subset(t, <-w, want)
		}
	})
}

func TestReportsOfOneLineAreBoundedAndHideNoRefusal(t *testing.T) {
	observer, w := newObserver(t)
	for i := range 1000 {
		observer.Observe(t.Context(), reportOf(fmt.Sprint(i, ":invoice")))
	}
	assert.Len(t, w, 17)
	w.drain()
	for _, model := range []string{"invoice", "line", "line"} {
		observer.Observe(t.Context(), applock.Event{Kind: applock.EventReport, Err: fmt.Errorf("%w: model %s", applock.ErrUnsupported, model)})
	}
	require.Len(t, w, 2)
	assert.Equal(t, "applock: would refuse", (<-w)["msg"])
	assert.Contains(t, (<-w)["error"], "model line")
}

func TestRiskOfADeadlockIsLoggedOnceWithBothLines(t *testing.T) {
	observer, w := newObserver(t)
	db := testdb.New(t, testdb.SQLite).Open(t)
	require.NoError(t, db.Use(applock.New(applock.ReportOnly(), applock.Observe(observer))))
	require.NoError(t, db.AutoMigrate(&invoice{}))
	var first, second string
	for id := range int64(3) {
		tx := db.Begin()
		first = here(t, tx.Create(&invoice{ID: 7 + id}).Error)
		second = here(t, tx.Create(&invoice{ID: 1 + id}).Error)
		require.NoError(t, tx.Commit().Error)
	}
	w.expect(t, "applock: would lock", first)
	got := w.expect(t, "applock: would risk a deadlock", second)
	assert.Equal(t, first, got["earlier"])
	assert.Contains(t, got["error"], "WithAppLocks")
	w.expect(t, "applock: would lock", second)
	assert.Empty(t, w)

	w.expect(t, "applock: would not lock", here(t, db.Table("invoices").Where("id = 1").Update("status", "paid").Error))
}
