package outbox_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

// counting returns a hook that counts the statements that contain part.
func counting(part string, n *atomic.Int64) func(string) error {
	return func(query string) error {
		if strings.Contains(query, part) {
			n.Add(1)
		}
		return nil
	}
}

func TestPollsSkipWhatTheRelayAlreadyHas(t *testing.T) {
	d := testdb.New(t, testdb.SQLite)
	db, g := open(t, d), newGate()
	add(t, db, outbox.Message{ID: "running"}, outbox.Message{ID: "next suspect"})
	require.NoError(t, db.Exec("UPDATE applock_outbox SET lease = 42").Error)
	var polls, claims atomic.Int64
	countPolls, countClaims := counting("WITH RECURSIVE", &polls), counting(claimStatement, &claims)
	start(t, hooked(t, d, func(query string) error { return errors.Join(countPolls(query), countClaims(query)) }), g.deliver)
	receive(t, g.inbox)
	// As if another relay had taken it over, and failed.
	require.NoError(t, db.Exec("UPDATE applock_outbox SET lease = NULL, due_at = 1 WHERE seq = 1").Error)
	since := polls.Load()
	require.Eventually(t, func() bool { return polls.Load() > since+2 }, patience, time.Millisecond)
	require.EqualValues(t, 2, claims.Load(), "the claim that found the suspects, and one takeover")
	require.Empty(t, g.inbox)
}

func TestLastAttemptDoesNotWaitForABusyKey(t *testing.T) {
	db, in := open(t, testdb.New(t, testdb.SQLite)), newInbox()
	add(t, db, outbox.Message{ID: "suspect"})
	require.NoError(t, db.Exec("UPDATE applock_outbox SET lease = 42, due_at = 9000000000000").Error)
	add(t, db, numbered("k", 1, 200)...)
	start(t, db, func(ctx context.Context, m outbox.Message) error {
		if m.Topic == "5" {
			assert.NoError(t, db.Exec("UPDATE applock_outbox SET due_at = 1 WHERE lease = 42").Error)
		}
		time.Sleep(2 * time.Millisecond) // so that many polls fall into the backlog
		return in.deliver(ctx, m)
	}, outbox.MaxAttempts(1))
	for m := receive(t, in); m.ID != "suspect"; m = receive(t, in) {
		require.NotEqual(t, "150", m.Topic)
	}
}

func TestDeadKeyLeavesRoomToReadAhead(t *testing.T) {
	d := testdb.New(t, testdb.SQLite)
	db := open(t, d)
	add(t, db, numbered("dead", 1, 300)...)
	var followers atomic.Int64
	start(t, hooked(t, d, counting(followerStatement, &followers)), func(_ context.Context, m outbox.Message) error {
		if m.Key == "dead0" && m.Topic == "1" {
			return outbox.Permanent(errDeclined)
		}
		return nil
	})
	awaitBacklog(t, db, 298, 1)
	add(t, db, numbered("k", 1, 5)...)
	awaitBacklog(t, db, 298, 1)
	require.NotZero(t, followers.Load())
}

func TestResultIsRecordedWhileEveryWorkerIsBusy(t *testing.T) {
	db, g := open(t, testdb.New(t, testdb.SQLite)), newGate()
	add(t, db, outbox.Message{ID: "quick"}, outbox.Message{ID: "slow"})
	start(t, db, func(ctx context.Context, m outbox.Message) error {
		if m.ID == "quick" {
			return nil
		}
		return g.deliver(ctx, m)
	}, outbox.Concurrency(1), outbox.Lease(15*time.Second), outbox.PollInterval(time.Hour))
	awaitBacklog(t, db, 1, 0)
	require.Zero(t, stateOf(t, db, "slow")[3], "the result waited for the slow one to fail")
}

func TestRelayRestsAfterADatabaseError(t *testing.T) {
	reports, began := make(chan error, 10_000), time.Now()
	db := hooked(t, testdb.New(t, testdb.SQLite), func(string) error { return assert.AnError })
	start(t, db, newInbox().deliver, outbox.OnError(func(err error) { reports <- err }))
	for range 5 {
		require.ErrorIs(t, receive(t, reports), assert.AnError)
	}
	require.GreaterOrEqual(t, time.Since(began), (10+20+40+80)*time.Millisecond/2)
}
