package table_test

import (
	"context"
	"net/url"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func eachServer(t *testing.T, test func(t *testing.T, e testdb.Engine)) {
	t.Parallel()
	for _, e := range servers {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			test(t, e)
		})
	}
}

// slow is a heartbeat that outlasts a server's start on a loaded machine.
var slow = applock.Heartbeat(world.Patience)

// assertSurvived has h renewed now, beside a lease with a quick heartbeat.
func assertSurvived(w *world.World, h *applock.Handle, name string) {
	w.Helper()
	w.Await("a connection", func() bool { return fenced(h.Context(), w.DB, world.Nothing) == nil || h.Context().Err() != nil })
	pace := w.LockSession(w.DB, "pace", quick)
	awaitRenewals(w, w.Rival, h, 1)
	assert.True(w, w.Busy(name))
	assert.NoError(w, pace.Release())
	assert.NoError(w, h.Release())
}

func TestLeaseSurvivesItsConnections(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		h := w.LockSession(w.DB, "job", applock.Heartbeat(2*beat))
		for _, fault := range []func(){proxy.Cut, proxy.Freeze} {
			fault()
			awaitRenewals(w, w.Rival, h, 1)
		}
		proxy.Cut()
		assert.NoError(w, h.Release())
		assert.False(w, w.Busy("job"))
	}, servers...)
}

func TestReleaseOnACutConnectionReportsASuccessor(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		h := w.LockSession(w.DB, "job", slow)
		require.NoError(w, w.Rival.Exec("UPDATE applock_locks SET expires_at = 1 WHERE expires_at > 0").Error, "as if the server's clock had jumped")
		next := w.LockSession(w.Rival, "job", slow)
		proxy.Cut()
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
		assert.NoError(w, next.Release())
	}, servers...)
}

func TestReleaseThatGotNoAnswerIsNoLoss(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		h := w.LockSession(w.DB, "job", slow)
		cut := proxy.CutAtCommit(true)
		assert.NoError(w, h.Release())
		<-cut
		assert.False(w, w.Busy("job"))
	}, servers...)
}

func TestCutOffHolderStopsBeforeItsSuccessorStarts(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w, proxy := w.BehindProxy()
		h := w.LockSession(w.DB, "job", quick)
		awaitRenewals(w, w.Rival, h, 1)
		resume := proxy.Stall()
		next := w.LockSession(w.Rival, "job", slow)
		assert.ErrorIs(w, context.Cause(h.Context()), applock.ErrLockLost)

		resume() // the renewals that were on their way now arrive
		assert.ErrorIs(w, h.Release(), applock.ErrLockLost)
		assert.ErrorIs(w, fenced(context.WithoutCancel(h.Context()), w.Rival, w.MustNotRun), applock.ErrLockLost)
		assert.Greater(w, token(w.T, next), token(w.T, h))
		assert.NoError(w, next.Release())
	}, servers...)
}

func TestLeaseSurvivesARestart(t *testing.T) {
	eachServer(t, func(t *testing.T, e testdb.Engine) {
		world.NeedsFull(t)
		w := world.NewWithTable(t, testdb.NewPair(t, e, testdb.Asynchronous).Primary)
		h := w.LockSession(w.DB, "job", slow)
		w.Crash(w)
		w.Restart(w)
		assertSurvived(w, h, "job")
	})
}

func TestLeaseSurvivesAPauseThatItDoesNotHoldUp(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		bounced := world.NewWithTable(w.T, w.Bounced(w))
		h := bounced.LockSession(bounced.DB, "job", applock.Heartbeat(2*beat))
		console, err := url.Parse(bounced.DSN)
		require.NoError(w, err)
		console.Path, console.RawQuery = "/pgbouncer", "sslmode=disable"
		admin, err := pgconn.Connect(w.Context(), console.String())
		require.NoError(w, err)
		defer func() { _ = admin.Close(w.Context()) }()
		awaitRenewals(w, w.Rival, h, 1)
		require.NoError(w, admin.Exec(w.Context(), "PAUSE").Close())
		assert.ErrorIs(w, applock.WithAppLock(w.Rival, "job", w.MustNotRun, applock.Timeout(3*beat)), applock.ErrTimeout)
		require.NoError(w, admin.Exec(w.Context(), "RESUME").Close())
		awaitRenewals(w, w.Rival, h, 1)
		assert.NoError(w, h.Release())
	}, testdb.Postgres)
}

func TestFailoverWithSynchronousCommits(t *testing.T) {
	eachServer(t, func(t *testing.T, e testdb.Engine) {
		pair := testdb.NewPair(t, e, testdb.Synchronous)
		old := world.NewWithTable(t, pair.Primary)
		w, proxy := old.BehindProxy()
		w.Rival = (&world.World{T: t, Database: pair.Standby, Table: true}).Pool()
		pair.CatchUp(t)
		assertRefused(w, w.Rival, applock.ErrUnsupported, "read-only")

		follows, stays := w.LockSession(w.DB, "follows", slow), old.LockSession(old.DB, "stays", quick)
		pair.Promote(t)
		proxy.PointAt(t, pair.Primary)
		proxy.Cut()
		next := w.LockSession(w.Rival, "stays", quick)
		assert.ErrorIs(w, context.Cause(stays.Context()), applock.ErrLockLost, "the old primary can confirm no renewal")
		assert.Greater(w, token(t, next), token(t, stays))
		assertSurvived(w, follows, "follows")
	})
}

func TestLeaderLeavesAReadOnlyServerAndComesBack(t *testing.T) {
	eachServer(t, func(t *testing.T, e testdb.Engine) {
		w := world.NewWithTable(t, testdb.NewPrivate(t, e))
		ctx, cancel := context.WithCancel(t.Context())
		terms := make(chan context.Context, 10)
		var events world.Recorder
		done := world.Start(func() error {
			return applock.Lead(w.DB.WithContext(ctx), "leader", func(ctx context.Context) error {
				terms <- ctx
				<-ctx.Done()
				return nil
			}, quick, applock.Observe(&events))
		})
		first := <-terms
		w.SetReadOnly(t, true)
		<-first.Done()
		assertRefused(w, w.Rival, applock.ErrUnsupported, "read-only")
		w.Await("a refused candidate", func() bool { return len(events.Of(applock.EventRetry)) > 2 })
		assert.Empty(w, terms)
		w.SetReadOnly(t, false)
		select {
		case <-terms:
		case <-time.After(world.Patience):
			w.Error("nobody was elected again")
		}
		cancel()
		<-done
	})
}

func TestReadsThroughPgpoolAreCurrent(t *testing.T) {
	t.Parallel()
	world.NeedsFull(t)
	pair := testdb.NewPair(t, testdb.Postgres, testdb.Asynchronous)
	direct := world.NewWithTable(t, pair.Primary)
	direct.CreateCounter()
	pair.CatchUp(t)
	w := &world.World{T: t, Database: pair.Pgpool(t), Table: true}
	defer pair.PauseReplay(t)()
	world.InParallel(6, func(int) {
		db := w.Pool()
		for range 10 {
			assert.NoError(w, applock.WithAppLock(db, "a", world.Increment))
			assert.NoError(w, applock.WithSessionLock(db, "a", func(ctx context.Context) error { return fenced(ctx, db, world.Increment) }))
			assert.NoError(w, db.Transaction(func(tx *gorm.DB) error { return applock.WithAppLocks(tx, []string{"a", "b"}, world.Increment) }))
		}
	})
	assert.Equal(w, 180, direct.Total())
}

// withSources opens a pool whose writes dbresolver sends to any of the databases.
func withSources(w *world.World, databases ...*testdb.Database) *gorm.DB {
	var sources []gorm.Dialector
	for _, d := range databases {
		sources = append(sources, d.Dialector())
	}
	db, resolver := w.Pool(), dbresolver.Register(dbresolver.Config{Sources: sources})
	require.NoError(w, db.Use(resolver))
	w.Cleanup(func() {
		_ = resolver.Call(func(pool gorm.ConnPool) error {
			if closer, ok := pool.(interface{ Close() error }); ok {
				_ = closer.Close()
			}
			return nil
		})
	})
	return db
}

func TestSourcesMustShareTheTable(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		assert.NoError(w, applock.WithAppLock(withSources(w, w.Database, w.Database), "a", world.Nothing))
		world.NeedsFull(w.T)
		other := world.NewWithTable(w.T, testdb.New(w, w.Engine))
		assert.ErrorIs(w, applock.WithAppLock(withSources(w, w.Database, other.Database), "a", w.MustNotRun), applock.ErrUnsupported)
	}, testdb.Postgres)
}
