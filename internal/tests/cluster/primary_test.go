package cluster_test

import (
	"context"
	"database/sql"
	"errors"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
)

func TestStandbyIsRefused(t *testing.T) {
	eachPair(t, func(w *world.World, pair *testdb.Pair) {
		standby := world.New(w.T, pair.Standby)
		assertRefused(w, standby.DB, "replica", "primary")
		_, err := applock.Inspect(standby.DB)
		assert.ErrorContains(w, err, "is a replica")
	})
}

func TestDemotedPrimaryHasNoLeader(t *testing.T) {
	eachPair(t, func(w *world.World, pair *testdb.Pair) {
		term := receive(w, "a leader", candidate(w, w.DB))
		var events world.Recorder
		second := candidate(w, w.Rival, applock.Observe(&events))
		w.AwaitServerWaiters(1)
		pair.Primary.SetReadOnly(w, true)
		receive(w, "the leader to stop", term.Done())
		assert.ErrorIs(w, context.Cause(term), applock.ErrLockLost)
		w.Await("the candidate's refusal", func() bool { return len(events.Of(applock.EventRetry)) > 1 })
		assert.Empty(w, second)
		assertRefused(w, w.Pool(), "read-only")
	})
}

func TestReadOnlyRoleOrTransactionOnAPrimaryStillLocks(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, applock.Acquire(w.Begin(w.DB, &sql.TxOptions{ReadOnly: true}), []string{"t"}))
		w.DSN += "&default_transaction_read_only=on"
		db := w.Pool()
		assert.NoError(w, applock.Check(db))
		assert.NoError(w, applock.WithAppLocks(db, []string{"a", "b"}, world.Nothing))
	}, testdb.Postgres)
}

func TestEverythingFindsTheNewPrimary(t *testing.T) {
	eachPair(t, func(w *world.World, pair *testdb.Pair) {
		w.CreateCounter()
		require.NoError(w, errors.Join(once.Migrate(w.DB), outbox.Migrate(w.DB)))
		behind, address := w.BehindProxy()
		// Each has a pool of its own, full of connections to the old primary.
		pool := func() *gorm.DB {
			db := behind.Pool()
			world.SQLDB(w, db).SetMaxIdleConns(4)
			for _, tx := range []*gorm.DB{w.Begin(db), w.Begin(db), w.Begin(db)} {
				require.NoError(w, tx.Commit().Error)
			}
			return db
		}
		locks, operations, relayed := pool(), pool(), pool()
		terms := candidate(w, pool())
		first := receive(w, "a leader", terms)
		ctx, stop := context.WithCancel(w.Context())
		delivered := make(chan string, 1)
		relay := outbox.NewRelay(relayed, func(_ context.Context, m outbox.Message) error {
			delivered <- m.Topic
			return nil
		}, outbox.OnError(func(error) {}))
		stopped := world.Start(func() error { return relay.Run(ctx) })
		defer func() { stop(); assert.NoError(w, <-stopped) }()

		pair.Switchover(w)
		address.PointAt(w, pair.Primary)
		now := world.New(w.T, pair.Primary)
		require.NoError(w, applock.WithAppLock(locks, "a", world.Increment))
		_, _, err := once.Do(operations, once.Op{Resource: "a", ID: "1"}, func(tx *gorm.DB) (int, error) {
			return 0, errors.Join(world.Increment(tx), outbox.Add(tx, outbox.Message{Topic: "moved"}))
		})
		require.NoError(w, err)
		assert.Equal(w, 2, now.Total())
		assert.Equal(w, "moved", receive(w, "the message", delivered))
		receive(w, "the first term's end", first.Done())
		receive(w, "the next term", terms)
		assert.True(w, now.Busy("leader"))
	})
}

func TestOldLeaderDoesNotPassFenceOnThePromotedStandby(t *testing.T) {
	eachPair(t, func(w *world.World, pair *testdb.Pair) {
		behind, address := w.BehindProxy()
		world.SQLDB(w, behind.DB).SetMaxIdleConns(0)
		old := behind.DB.WithContext(w.LockSession(behind.DB, "leader", applock.Heartbeat(time.Hour)).Context())
		require.NoError(w, applock.Fence(w.Begin(old)))
		pair.Promote(w)
		address.PointAt(w, pair.Primary)
		w.LockSession(world.New(w.T, pair.Primary).DB, "leader")
		assert.ErrorIs(w, old.Transaction(applock.Fence), applock.ErrLockLost)
	})
}

func TestLeaderIsElectedPastAFrozenFirstHost(t *testing.T) {
	eachPair(t, func(w *world.World, pair *testdb.Pair) {
		first, proxy := pair.Primary.Proxied(w)
		both := first.WithFallback(w, pair.Standby)
		dsn, err := url.Parse(both.DSN)
		require.NoError(w, err)
		query := dsn.Query()
		query.Set("connect_timeout", "6") // longer than a candidate's other steps
		// Older versions of pgx give two ports of one address a single timeout.
		query.Set("host", "127.0.0.1,::ffff:127.0.0.1")
		dsn.RawQuery = query.Encode()
		both.DSN = dsn.String()
		terms := candidate(w, world.New(w.T, both).DB)
		receive(w, "a leader", terms)
		defer proxy.Stall()()
		pair.Promote(w)
		receive(w, "a leader on the second host", terms)
		assert.True(w, world.New(w.T, pair.Primary).Busy("leader"))
	}, testdb.Postgres)
}

func TestReplicaThatTakesWritesGetsOneWarning(t *testing.T) {
	eachPair(t, func(w *world.World, pair *testdb.Pair) {
		pair.Standby.SetReadOnly(w, false)
		replica := world.New(w.T, pair.Standby)
		for warnings, opts := range [][]applock.Option{{applock.SingleWriter()}, nil} {
			db, log := replica.Logged(opts...)
			for range 2 {
				require.NoError(w, applock.WithAppLock(db, "a", world.Nothing))
			}
			assert.Len(w, log.Lines("SingleWriter"), warnings)
		}
		db, log := w.Logged()
		require.NoError(w, applock.WithAppLock(db, "a", world.Nothing))
		assert.Empty(w, log.Lines(""))
	}, testdb.MySQL)
}
