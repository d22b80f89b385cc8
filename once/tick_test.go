package once_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
	"github.com/gorm-applock/applock/once"
)

var midnight = time.Date(2026, time.March, 1, 0, 0, 0, 0, time.UTC)

func succeed(context.Context) error { return nil }

func requireTick(t *testing.T, want bool, db *gorm.DB, job string, tick time.Time) {
	t.Helper()
	ran, err := once.Tick(db, job, tick, succeed)
	require.NoError(t, err)
	require.Equal(t, want, ran)
}

// onWait is an observer that calls itself when a session lock is requested.
type onWait func()

func (fn onWait) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventWait && e.Session {
		fn()
	}
}

func TestTickRunsOnOneReplica(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		const replicas = 3
		db := prepare(t, d)
		var asked, done sync.WaitGroup
		var calls, reported atomic.Int64
		asked.Add(replicas)
		for n := range replicas {
			replica, local := open(t, d), midnight.In(time.FixedZone("", n*3600))
			arrive := sync.OnceFunc(asked.Done)
			done.Go(func() {
				defer arrive()
				ran, err := once.Tick(replica, "report", local, func(context.Context) error {
					calls.Add(1)
					asked.Wait() // so all have looked for the record, and found none
					return nil
				}, applock.Observe(onWait(arrive)), applock.Slots(replicas))
				if assert.NoError(t, err) && ran {
					reported.Add(1)
				}
			})
		}
		done.Wait()
		require.Equal(t, [2]int64{1, 1}, [2]int64{calls.Load(), reported.Load()})

		requireTick(t, true, db, "another job", midnight)
		ran, err := once.Tick(db, "report", midnight.Add(time.Millisecond), func(context.Context) error {
			requireTick(t, false, open(t, d), "report", midnight) // without waiting for this run
			ran, err := once.Tick(open(t, d), "report", midnight.Add(time.Hour), succeed, applock.Timeout(0))
			require.ErrorIs(t, err, applock.ErrTimeout)
			require.False(t, ran)
			return nil
		})
		require.NoError(t, err)
		require.True(t, ran)
	}, servers...)
}

func TestFailedTickIsNotRecorded(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		ran, err := once.Tick(db, "report", midnight, func(context.Context) error { return errDeclined })
		require.ErrorIs(t, err, errDeclined)
		require.True(t, ran)
		require.Panics(t, func() { _, _ = once.Tick(db, "report", midnight, func(context.Context) error { panic("oops") }) })
		requireTick(t, true, db, "report", midnight)
	}, servers...)
}

// No heartbeat tells the first replica of its loss, so only the fence keeps it from recording.
func TestWaitingReplicaTakesATickOver(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		locktest.Skip(t, d, "keeps a lease across a cut connection")
		db := prepare(t, d)
		proxied, proxy := d.Proxied(t)
		first := open(t, proxied)
		pool, err := first.DB()
		require.NoError(t, err)
		pool.SetMaxIdleConns(0) // the cut must not be what fails the record

		waiting, tookOver, firstEnded, second := make(chan struct{}), make(chan struct{}), make(chan struct{}), make(chan error, 1)
		_, err = once.Tick(first, "report", midnight, func(context.Context) error {
			go func() {
				_, err := once.Tick(db, "report", midnight, func(context.Context) error {
					close(tookOver)
					<-firstEnded
					return errDeclined
				}, applock.Observe(onWait(sync.OnceFunc(func() { close(waiting) }))))
				second <- err
			}()
			<-waiting
			proxy.Cut()
			<-tookOver
			return nil
		}, applock.Heartbeat(time.Hour))
		close(firstEnded)
		require.ErrorIs(t, err, applock.ErrLockLost)
		require.ErrorIs(t, <-second, errDeclined)
		require.Zero(t, rows(t, db, once.DefaultTable))
	}, servers...)
}

func TestTickReportsARivalUnderAnotherPrincipal(t *testing.T) {
	db := prepare(t, testdb.New(t, testdb.Postgres))
	_, err := once.Tick(db, "report", midnight, func(context.Context) error {
		requireTick(t, true, db, "report", midnight)
		return nil
	}, applock.Principal("other"))
	require.ErrorIs(t, err, applock.ErrLockLost)
}

func TestTickIgnoresALaggingReplica(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		lagging := testdb.New(t, d.Engine) // it has the table, and never gets a row
		source := prepare(t, d)
		db := prepare(t, lagging)
		resolver := dbresolver.Register(dbresolver.Config{Sources: []gorm.Dialector{d.Dialector()}, Replicas: []gorm.Dialector{lagging.Dialector()}})
		require.NoError(t, db.Use(resolver))
		defer resolver.SetMaxIdleConns(0)
		requireTick(t, true, db, "report", midnight)
		requireTick(t, false, db, "report", midnight)
		requireTick(t, false, db.Clauses(dbresolver.Read), "report", midnight)
		requireTick(t, false, source, "report", midnight)
	}, servers...)
}

func TestStoredFormatOfATick(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		if d.Engine == testdb.SQLite { // which has session locks only with the table
			db = d.Open(t)
			require.NoError(t, db.Use(applock.New(applock.LockTable(""))))
			require.NoError(t, applock.MigrateLocks(db))
		}
		requireTick(t, true, db, "eu:report", midnight.In(time.FixedZone("", 3600)))
		_, found, err := once.Peek[*int](db, once.DefaultTable, once.Op{Resource: "cron:eu%3Areport", ID: "2026-03-01T00:00:00Z"})
		require.NoError(t, err)
		require.True(t, found)
	})
}

func TestTickRefuses(t *testing.T) {
	db := prepare(t, testdb.New(t, testdb.SQLite))
	tick := func(db *gorm.DB, job string, at time.Time, opts ...applock.Option) error {
		_, err := once.Tick(db, job, at, func(context.Context) error { return errors.New("it ran") }, opts...)
		return err
	}
	_, nilFunc := once.Tick(db, "report", midnight, nil)
	for cause, err := range map[string]error{
		"not open":         tick(nil, "report", midnight),
		"job's name":       tick(db, "", midnight),
		"not zero":         tick(db, "report", time.Time{}),
		"exclusively":      tick(db, "report", midnight, applock.Shared),
		"fn is nil":        nilFunc,
		"in a transaction": db.Transaction(func(tx *gorm.DB) error { return tick(tx, "report", midnight) }),
	} {
		require.ErrorIs(t, err, applock.ErrInvalid)
		require.ErrorContains(t, err, cause)
	}
	locktest.Skip(t, &testdb.Database{Engine: testdb.SQLite}, "gives SQLite session locks")
	require.ErrorIs(t, tick(db, "report", midnight), applock.ErrUnsupported)
}
