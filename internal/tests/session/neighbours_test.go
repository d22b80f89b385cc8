package session_test

import (
	"context"
	"errors"
	"regexp"
	"runtime"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// These tests are about what a session lock does to the rest of the server and the process.

// pg_repack waits in this way for the transactions that were open when it began.
func TestIdleHolderEndsItsTransactionAtEachHeartbeat(t *testing.T) {
	world.Each(t, func(w *world.World) {
		h := w.LockSession(w.DB, "leader", applock.Heartbeat(time.Second))
		id := holderOf(w, "leader")
		transaction := func() (vxid string) {
			require.NoError(w, w.Rival.Raw("SELECT virtualtransaction FROM pg_locks WHERE pid = ? LIMIT 1", id).Scan(&vxid).Error)
			return vxid
		}
		first := transaction()
		w.Await("the next transaction", func() bool { return transaction() != first })
		assert.True(w, w.Busy("leader"))
		assert.NoError(w, h.Release())
	}, testdb.Postgres)
}

func TestHolderKeepsNoLockOnACatalog(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.LockSession(w.Rival, "shared", applock.Shared, unaware)
		w.LockSession(w.DB, "shared", applock.Shared, unaware)
		h := w.LockSession(w.DB, "leader", unaware)
		require.NoError(w, w.DB.WithContext(h.Context()).Transaction(fence))
		var tables []string
		require.NoError(w, w.Rival.Raw(`SELECT c.relname FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_stat_activity a ON a.pid = l.pid
			WHERE c.relkind <> 'v' AND a.datname = current_database() AND a.pid <> pg_backend_pid() AND a.backend_type = 'client backend'`).Scan(&tables).Error)
		assert.Empty(w, tables, "VACUUM FULL would wait for these")
	}, testdb.Postgres)
}

func TestFenceDoesNotListTheServersLocks(t *testing.T) {
	world.Each(t, func(w *world.World) {
		log := &world.PanicsOn{Interface: logger.Discard}
		log.Statement = regexp.MustCompile("^$")
		db := w.DB.Session(&gorm.Session{Logger: log})
		h := w.LockSession(db, "leader", unaware)
		log.Statement = regexp.MustCompile("pg_locks")
		assert.NoError(w, db.WithContext(h.Context()).Transaction(fence))
	}, testdb.Postgres)
}

func TestWaiterIsServedAmongWorkersThatTakeTurns(t *testing.T) {
	world.Each(t, func(w *world.World) {
		// Together they take longer than the waiter's first two kinds of step.
		const workers, turn = 5, 900 * time.Millisecond
		ctx, stop := context.WithCancel(w.Context())
		var turns atomic.Int64
		done := world.Start(func() error {
			world.InParallel(workers, func(int) {
				db := w.Pool().WithContext(ctx)
				for ctx.Err() == nil {
					_ = applock.WithAppLock(db, "a", func(*gorm.DB) error {
						turns.Add(1)
						select {
						case <-time.After(turn):
						case <-ctx.Done():
						}
						return nil
					})
				}
			})
			return nil
		})
		w.AwaitServerWaiters(workers - 1)
		assert.NoError(w, applock.WithSessionLock(w.DB, "a", world.Idle))
		assert.LessOrEqual(w, turns.Load(), int64(3*workers))
		stop()
		<-done
	}, testdb.Postgres)
}

func TestTerminateSparesANameThatItsConnectionHasTakenAgain(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no sys.dm_tran_locks")
		heartbeat := applock.Heartbeat(time.Second)
		neighbour, h := w.LockSession(w.DB, "neighbour", heartbeat), w.LockSession(w.DB, "job", heartbeat)
		entry := func() (info applock.LockInfo) {
			w.Await("heartbeats", func() bool {
				infos, err := applock.Inspect(w.Rival, "job")
				require.NoError(w, err)
				info = infos[0]
				return info.Age > 1500*time.Millisecond
			})
			return info
		}
		old := entry()
		require.NoError(w, h.Release())
		h = w.LockSession(w.DB, "job", heartbeat)
		assert.ErrorIs(w, applock.Terminate(w.Rival, old), applock.ErrNotHeld)
		current := entry()
		require.Equal(w, old.SessionID, current.SessionID)
		assert.ErrorIs(w, applock.Terminate(w.Rival, old), applock.ErrNotHeld)
		require.NoError(w, neighbour.Release())
		require.NoError(w, applock.Terminate(w.Rival, current))
		<-h.Context().Done()
	}, world.Servers...)
}

func TestHandleDoesNotKeepThoseThatWereExchangedForIt(t *testing.T) {
	world.Each(t, func(w *world.World) {
		type key struct{}
		outer := w.LockSession(w.DB.WithContext(context.WithValue(w.Context(), key{}, 7)), "outer")
		h, err := applock.LockSession(w.DB.WithContext(outer.Context()), "first")
		require.NoError(w, err)
		// Only the first handle's request has this logger.
		log := &world.Log{Interface: logger.Discard}
		first := weak.Make(log)
		for i := range 5 {
			db := w.DB.WithContext(h.Context())
			if i == 0 {
				db.Logger, log = log, nil
			}
			next, err := applock.LockSession(db, applock.Name("n", i))
			require.NoError(w, errors.Join(err, h.Release()))
			h = next
		}
		w.Await("the garbage collector", func() bool { runtime.GC(); return first.Value() == nil })
		assert.Equal(w, 7, h.Context().Value(key{}))
		assert.ErrorIs(w, applock.WithSessionLock(w.DB.WithContext(h.Context()), "outer", world.Idle), applock.ErrDeadlock)
		assert.NoError(w, h.Release())
	}, testdb.Postgres)
}

func TestRequestWithADeadlineOfMicrosecondsLeavesNothing(t *testing.T) {
	world.Each(t, func(w *world.World) {
		release := w.Hold(w.DB, "a")
		for i := range 100 {
			ctx, cancel := context.WithTimeout(w.Context(), time.Duration(10*i)*time.Microsecond)
			_, err := applock.LockSession(w.DB.WithContext(ctx), "a")
			cancel()
			require.ErrorIs(w, err, applock.ErrCanceled)
		}
		release()
		w.AwaitFree("a")
	}, world.Servers...)
}

type panicsAtEnd struct{}

func (panicsAtEnd) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventEnd {
		panic(world.ErrBoom)
	}
}

func TestPanicAtTheEndOfALostHandleIsLogged(t *testing.T) {
	world.Each(t, func(w *world.World) {
		db, log := w.Logged(applock.Observe(panicsAtEnd{}))
		h, err := applock.LockSession(db, "a", applock.Heartbeat(time.Second))
		require.NoError(w, err)
		w.Kill(w, holderOf(w, "a"))
		w.Await("the log line", func() bool { return len(log.Lines("boom")) == 1 })
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
	}, testdb.Postgres, testdb.MySQL)
}

// CockroachDB has such functions.
func TestServerWhoseSessionLocksDoNothingIsRefused(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.Rival.Exec(`CREATE SCHEMA idle;
			CREATE FUNCTION idle.pg_try_advisory_lock(bigint) RETURNS boolean LANGUAGE sql AS 'SELECT true';
			CREATE FUNCTION idle.pg_advisory_unlock(bigint) RETURNS boolean LANGUAGE sql AS 'SELECT true'`).Error)
		w.DSN += "&search_path=idle,public,pg_catalog"
		mustNotRun := func(context.Context) error { return w.MustNotRun(nil) }
		for _, err := range []error{applock.WithSessionLock(w.Pool(), "a", mustNotRun), applock.Lead(w.Pool(), "a", mustNotRun), applock.Check(w.Pool())} {
			assert.ErrorIs(w, err, applock.ErrUnsupported)
			assert.ErrorContains(w, err, "LockTable")
		}
	}, testdb.Postgres)
}
