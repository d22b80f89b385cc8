package slogapplock_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/slogapplock"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

func nothing(*gorm.DB) error { return nil }

type invoice struct {
	ID     int64
	Status string
}

func (invoice) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{ID}"}} }

// warnings is a slog.Handler that flattens each record.
type warnings chan map[string]string

func (warnings) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }
func (w warnings) WithAttrs([]slog.Attr) slog.Handler             { return w }
func (w warnings) WithGroup(string) slog.Handler                  { return w }

func (w warnings) Handle(_ context.Context, r slog.Record) error {
	fields := map[string]string{"msg": r.Message}
	if source := r.Source(); source != nil {
		fields["source"] = fmt.Sprintf("%s:%d", source.File, source.Line)
	}
	r.Attrs(func(a slog.Attr) bool {
		fields[a.Key] = a.Value.String()
		return true
	})
	w <- fields
	return nil
}

func (w warnings) drain() {
	for len(w) > 0 {
		<-w
	}
}

// expect takes the next warning, and checks what it is and where it points.
func (w warnings) expect(t *testing.T, message, place string) map[string]string {
	t.Helper()
	select {
	case got := <-w:
		assert.Subset(t, got, map[string]string{"msg": message, "caller": place, "source": place})
		return got
	case <-time.After(10 * time.Second):
		require.FailNow(t, "no warning", message)
		return nil
	}
}

// here returns its caller's line, and checks the call that is made on it.
func here(t *testing.T, err error) string {
	t.Helper()
	require.NoError(t, err)
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprintf("%s:%d", file, line)
}

// wrapper is a user's observer, which is not the caller.
type wrapper struct{ inner applock.Observer }

func (w wrapper) Observe(ctx context.Context, e applock.Event) { w.inner.Observe(ctx, e) }

func open(t *testing.T, engine testdb.Engine, config slogapplock.Config) (*gorm.DB, warnings) {
	t.Helper()
	t.Parallel()
	w := make(warnings, 100)
	config.Logger = slog.New(w)
	observer, err := slogapplock.New(config)
	require.NoError(t, err)
	db := testdb.New(t, engine).Open(t)
	require.NoError(t, db.Use(applock.New(applock.Observe(wrapper{observer}))))
	return db, w
}

func TestCallerOfEachEntryPoint(t *testing.T) {
	const slow = "applock: slow wait"
	db, w := open(t, testdb.SQLite, slogapplock.Config{SlowWait: time.Nanosecond})
	require.NoError(t, db.AutoMigrate(&invoice{}))
	require.NoError(t, once.Migrate(db))
	w.drain()

	w.expect(t, slow, here(t, applock.WithAppLock(db, "a", nothing)))
	w.expect(t, slow, here(t, applock.Wrap(db).WithAppLock("a", nothing)))
	w.expect(t, slow, here(t, db.Scopes(applock.Lock("a")).Exec("DELETE FROM invoices").Error))
	w.expect(t, slow, here(t, db.Create(&invoice{ID: 1}).Error))
	w.expect(t, slow, here(t, db.Save(&invoice{ID: 1, Status: "paid"}).Error))
	w.expect(t, slow, here(t, gorm.G[invoice](db).Create(t.Context(), &invoice{ID: 2})))
	w.expect(t, slow, here(t, applock.WithRecordLock(db, &invoice{ID: 1}, nothing)))
	op, fn := once.Op{Resource: "a", ID: "1"}, func(*gorm.DB) (int, error) { return 1, nil }
	errOf := func(_ int, _ bool, err error) error { return err }
	w.expect(t, slow, here(t, errOf(once.Do(db, op, fn))))
	assert.Empty(t, w)
}

func TestSlowWaitThatFails(t *testing.T) {
	db, w := open(t, testdb.SQLite, slogapplock.Config{SlowWait: 10 * time.Millisecond})
	require.NoError(t, applock.WithAppLock(db, "a", func(*gorm.DB) error {
		w.drain()
		require.ErrorIs(t, applock.WithAppLock(db, "a", nothing, applock.Timeout(30*time.Millisecond)), applock.ErrTimeout)
		return nil
	}))
	require.Len(t, w, 1)
	got := <-w
	assert.Subset(t, got, map[string]string{"resource": "a", "count": "1", "outcome": "timeout"})
	assert.Contains(t, got["error"], "timed out")
}

func TestOrderViolation(t *testing.T) {
	db, w := open(t, testdb.SQLite, slogapplock.Config{SlowWait: applock.Forever, LongHold: applock.Forever})
	require.NoError(t, applock.WithAppLock(db, "b", func(tx *gorm.DB) error {
		got := w.expect(t, "applock: order violation", here(t, applock.Acquire(tx, []string{"a"})))
		assert.Contains(t, got["error"], `"a" is requested while "b" is held`)
		return nil
	}))
	assert.Empty(t, w)
}

func TestLeakedTransaction(t *testing.T) {
	db, w := open(t, testdb.SQLite, slogapplock.Config{SlowWait: applock.Forever, LongHold: 10 * time.Millisecond})
	tx := db.Begin()
	defer tx.Rollback()
	place := here(t, applock.Acquire(tx, []string{"a"}))
	held := w.expect(t, "applock: lock still held", place)
	require.NoError(t, tx.Commit().Error)
	ended := w.expect(t, "applock: long hold ended", place)
	assert.Subset(t, ended, map[string]string{"resource": "a", "holder": held["holder"]})
}

func TestSessionLockMayBeLong(t *testing.T) {
	db, w := open(t, testdb.Postgres, slogapplock.Config{SlowWait: applock.Forever, LongHold: time.Nanosecond})
	require.NoError(t, applock.WithSessionLock(db, "nightly", func(context.Context) error { return nil }))
	assert.Empty(t, w)
}

func TestNegativeThreshold(t *testing.T) {
	for field, config := range map[string]slogapplock.Config{"SlowWait": {SlowWait: -time.Second}, "LongHold": {LongHold: -time.Second}} {
		_, err := slogapplock.New(config)
		require.ErrorIs(t, err, applock.ErrInvalid)
		require.ErrorContains(t, err, field)
	}
}
