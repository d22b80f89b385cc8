package session_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestCanceledRequestFailsNoRelease(t *testing.T) {
	each(t, func(w *world) {
		h := w.lock(w.db, "job")
		ctx, cancel := context.WithCancel(w.Context())
		other, resume := w.startPaused(ctx, "other")
		released := start(h.Release)
		<-h.Context().Done()
		cancel()
		assert.ErrorIs(w, <-other, applock.ErrCanceled)
		resume()
		assert.NoError(w, <-released)
		assert.NoError(w, applock.WithSessionLock(w.rival, "other", idle))
	}, servers...)
}

func TestExpiredRequestFailsNoOther(t *testing.T) {
	each(t, func(w *world) {
		first, resume := w.startPaused(w.Context(), "first")
		ctx, cancel := context.WithTimeout(w.Context(), 100*time.Millisecond)
		defer cancel()
		assert.ErrorIs(w, applock.WithSessionLock(w.db.WithContext(ctx), "second", idle), applock.ErrCanceled)
		resume()
		assert.NoError(w, <-first)
	}, servers...)
}

func TestReleaseWaitsItsTurnWhileTheServerAnswers(t *testing.T) {
	each(t, func(w *world) {
		handles := make([]*applock.Handle, 30)
		for i := range handles {
			handles[i] = w.lock(w.db, applock.Name("shard", i))
		}
		w.proxy.SetLatency(lock.CleanupTimeout / 25)
		var all sync.WaitGroup
		for _, h := range handles {
			all.Go(func() { assert.NoError(w, h.Release()) })
		}
		all.Wait()
	}, testdb.Postgres)
}

func TestReleaseGivesUpOnASilentServer(t *testing.T) {
	each(t, func(w *world) {
		h := w.lock(w.db, "job", noHeartbeat)
		defer w.proxy.Stall()()
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
		w.await("the connection to be closed", func() bool { return w.pool(w.db).Stats().InUse == 0 })
	}, testdb.Postgres, testdb.MySQL)
}

func TestShortHeartbeatLosesOnlyItsOwnLock(t *testing.T) {
	each(t, func(w *world) {
		patient := w.lock(w.db, "nightly", noHeartbeat)
		hasty := w.lock(w.db, "hasty", applock.Heartbeat(200*time.Millisecond))
		resume := w.proxy.Stall()
		<-hasty.Context().Done()
		resume()
		assert.ErrorIs(w, context.Cause(hasty.Context()), applock.ErrLockLost)
		assert.NoError(w, applock.WithSessionLock(w.rival, "hasty", idle), "although the lost handle was not released")
		assert.True(w, w.busy(w.rival, "nightly"))
		assert.NoError(w, patient.Release())
	}, servers...)
}

func TestSilenceEndsEveryLockInItsOwnTime(t *testing.T) {
	each(t, func(w *world) {
		slow := w.lock(w.db, "slow", applock.Heartbeat(2*time.Second))
		fast := w.lock(w.db, "fast", applock.Heartbeat(500*time.Millisecond))
		defer w.proxy.Stall()()
		for _, h := range []*applock.Handle{fast, slow} {
			w.await("the loss", func() bool { return h.Context().Err() != nil })
			assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
		}
	}, testdb.Postgres, testdb.MySQL)
}

func TestIdleLimitFollowsTheLocksThatAreHeld(t *testing.T) {
	each(t, func(w *world) {
		behind, proxy := w.Proxied(w)
		behind.DSN += "&idle_in_transaction_session_timeout=100"
		db := w.use(behind.Open(w))
		first := w.lock(db, "first", noHeartbeat)
		h := w.lock(db, "job", applock.Heartbeat(time.Second))
		require.NoError(w, first.Release())
		before := proxy.RoundTrips()
		w.await("heartbeats", func() bool { return h.Context().Err() != nil || proxy.RoundTrips() > before+1 })
		defer proxy.Stall()()
		assert.NoError(w, applock.WithSessionLock(w.rival, "job", idle, applock.Timeout(patience/4)))
	}, testdb.Postgres)
}

func TestSharersShareConnectionsAndQueueBehindAWriter(t *testing.T) {
	each(t, func(w *world) {
		handles := make([]*applock.Handle, 30)
		var all sync.WaitGroup
		for i := range handles {
			if i < 10 {
				handles[i] = w.lock(w.db, "rates", applock.Shared)
			} else {
				all.Go(func() { handles[i] = w.lock(w.db, "rates", applock.Shared, applock.Timeout(0)) })
			}
		}
		all.Wait()
		assert.LessOrEqual(w, w.pool(w.db).Stats().InUse, 4)

		writer := start(func() error { return applock.WithAppLock(w.rival, "rates", nothing) })
		w.await("the writer", func() bool { return w.Waiters(w) == 1 })
		assert.True(w, w.busy(w.db, "rates", applock.Shared))
		for _, h := range handles {
			assert.Empty(w, writer)
			assert.NoError(w, h.Release())
		}
		assert.NoError(w, <-writer)
	}, testdb.Postgres, testdb.SQLServer)
}

func TestIdleLimitFitsTheLongestHeartbeat(t *testing.T) {
	each(t, func(w *world) {
		hasty := applock.Heartbeat(500 * time.Millisecond)
		for name, heartbeats := range map[string][]applock.Option{"first": {noHeartbeat, hasty}, "last": {hasty, noHeartbeat}} {
			behind, proxy := w.Proxied(w)
			behind.DSN += "&idle_in_transaction_session_timeout=100"
			db := w.use(behind.Open(w))
			handles := []*applock.Handle{w.lock(db, name+"1", heartbeats[0]), w.lock(db, name+"2", heartbeats[1])}
			patient, patientName := handles[1], name+"2"
			if name == "first" { // whose limit must outlast the other's heartbeats
				patient, patientName = handles[0], name+"1"
				before := proxy.RoundTrips()
				w.await("heartbeats", func() bool { return handles[1].Context().Err() != nil || proxy.RoundTrips() > before+1 })
			}
			resume := proxy.Stall()
			assert.ErrorIs(w, applock.WithSessionLock(w.rival, patientName, idle, applock.Timeout(3*time.Second)), applock.ErrTimeout,
				"the holder has not noticed anything yet")
			resume()
			assert.NoError(w, patient.Release())
		}
	}, testdb.Postgres)
}

func TestNewRequestsAvoidAStalledConnection(t *testing.T) {
	each(t, func(w *world) {
		first, resume := w.startPaused(w.Context(), "first")
		w.await("another connection", func() bool {
			return applock.WithSessionLock(w.db, "second", idle, applock.Timeout(100*time.Millisecond)) == nil
		})
		resume()
		assert.NoError(w, <-first)
	}, testdb.Postgres, testdb.MySQL)
}

func TestSpellingsOfAPrincipalAreOneLockOnlyWhereTheServerSaysSo(t *testing.T) {
	each(t, func(w *world) {
		if w.Engine != testdb.SQLServer {
			w.pool(w.db).SetMaxOpenConns(2)
		}
		h := w.lock(w.db, "job")
		for _, spelling := range []string{"PUBLIC", "public "} {
			principal := applock.Principal(spelling)
			assert.Equal(w, w.busy(w.rival, "job", principal), w.busy(w.db, "job", principal), spelling)
		}
		if w.Engine != testdb.SQLServer { // where they are two locks
			w.lock(w.db, "job", applock.Principal("PUBLIC"))
			assert.Equal(w, 1, w.pool(w.db).Stats().InUse)
		}
		assert.True(w, w.busy(w.rival, "job"))
		assert.NoError(w, h.Release())
	}, servers...)
}
