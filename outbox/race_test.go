package outbox_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

// These tests put a rival, a delay or a fault between two statements of a relay.

const (
	claimStatement    = "SET lease = "
	claimedRead       = " AND lease = "
	followerStatement = "SET delivered_at = CASE"
)

// beforeFirst returns a pool that calls act before the first statement that contains part.
func beforeFirst(t *testing.T, d *testdb.Database, part string, act func() error) *gorm.DB {
	var first sync.Once
	return hooked(t, d, func(query string) (err error) {
		if strings.Contains(query, part) {
			first.Do(func() { err = act() })
		}
		return err
	})
}

// visibleSQL are the engines on which a hook sees the text of every statement.
var visibleSQL = []testdb.Engine{testdb.SQLite, testdb.Postgres, testdb.MySQL}

func stateOf(t *testing.T, db *gorm.DB, id string) (state [4]int64) {
	assert.NoError(t, db.Raw("SELECT COALESCE(lease, 0), COALESCE(due_at, 0), delivered_at, attempts FROM applock_outbox WHERE id = ?", []byte(id)).
		Row().Scan(&state[0], &state[1], &state[2], &state[3]))
	return state
}

func TestRivalChangesAMessageBeforeItsClaim(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		for statement, keys := range map[string]string{claimStatement: "abc", followerStatement: "kkk"} {
			for _, change := range []string{"lease = 42, due_at = 9000000000000", "attempts = 1, due_at = 9000000000000", "attempts = 1, due_at = NULL"} {
				require.NoError(t, db.Exec("DELETE FROM applock_outbox").Error)
				add(t, db, outbox.Message{ID: "a", Key: keys[:1]}, outbox.Message{ID: "b", Key: keys[1:2]}, outbox.Message{ID: "x", Key: keys[2:]})
				in, changed := newInbox(), make(chan [4]int64, 1)
				stop := start(t, beforeFirst(t, d, statement, func() error {
					defer func() { changed <- stateOf(t, db, "x") }()
					return db.Exec("UPDATE applock_outbox SET "+change+" WHERE id = ?", []byte("x")).Error
				}), in.deliver)
				want := receive(t, changed)
				add(t, db, outbox.Message{ID: "end"})
				require.ElementsMatch(t, []string{"a", "b", "end"}, in.ids(t, 3), change)
				stop()
				require.Empty(t, in, change)
				require.Equal(t, want, stateOf(t, db, "x"), change)
			}
		}
	}, visibleSQL...)
}

func TestStopBetweenAClaimAndItsRead(t *testing.T) {
	d := testdb.New(t, testdb.SQLite)
	db, in := open(t, d), newInbox()
	add(t, db, outbox.Message{ID: "a"})
	ctx, stop := context.WithTimeout(t.Context(), patience)
	defer stop()
	require.NoError(t, outbox.NewRelay(beforeFirst(t, d, claimedRead, func() error {
		stop()
		return nil
	}), in.deliver).Run(ctx))
	require.Empty(t, in)
	require.Zero(t, stateOf(t, db, "a")[0], "it stays leased")
}

// A follower that comes too late to start is not delivered, so it must not be recorded as such.
func TestSlowClaimOfAFollowerLosesNothing(t *testing.T) {
	const lease = time.Second
	d := testdb.New(t, testdb.SQLite)
	db, in := open(t, d), newInbox()
	add(t, db, numbered("k", 1, 6)...)
	start(t, beforeFirst(t, d, followerStatement, func() error {
		time.Sleep(lease / 2)
		return nil
	}), in.deliver, outbox.Lease(lease), outbox.PollInterval(time.Hour))
	for want := 0; want < 6; {
		if topic := receive(t, in).Topic; topic != fmt.Sprint(want-1) { // a busy machine may cause a repeat
			require.Equal(t, fmt.Sprint(want), topic)
			want++
		}
	}
}

// With no poll to fall back on, the relay must try again whichever statement failed.
func TestEachStatementFailsOnce(t *testing.T) {
	for _, statement := range []string{"WHERE 1 = 0", "not_before > 0", "msg_key = x''", "WITH RECURSIVE", claimStatement, "SELECT COALESCE",
		"msg_key BETWEEN", followerStatement, "due_at = NULL, delivered_at", "attempts = attempts + 1"} {
		t.Run(statement, func(t *testing.T) {
			d := testdb.New(t, testdb.SQLite)
			db, in, reports := open(t, d), newInbox(), make(chan error, 100)
			add(t, db, numbered("k", 1, 5)...)
			stop := start(t, beforeFirst(t, d, statement, func() error { return assert.AnError }), func(ctx context.Context, m outbox.Message) error {
				if m.Topic == "bad" {
					return errDeclined
				}
				return in.deliver(ctx, m)
			}, outbox.PollInterval(time.Hour), outbox.MaxAttempts(1), outbox.OnError(func(err error) { reports <- err }))
			awaitBacklog(t, db, 0, 0)
			require.NoError(t, applock.WithAppLock(db, "wakes the relay", func(tx *gorm.DB) error { return outbox.Add(tx, outbox.Message{Topic: "bad"}) }))
			awaitBacklog(t, db, 0, 1)
			stop()
			require.Len(t, in, 5)
			for n := range 5 {
				require.Equal(t, fmt.Sprint(n), receive(t, in).Topic)
			}
			require.Len(t, reports, 2, "the fault and the dead letter")
		})
	}
}

func TestRelayNeedsNoPollToFinish(t *testing.T) {
	const many = 600 // more than one statement takes
	for name, fill := range map[string]func(*testing.T, *gorm.DB){
		"without keys": func(t *testing.T, db *gorm.DB) { add(t, db, make([]outbox.Message, many)...) },
		"with keys":    func(t *testing.T, db *gorm.DB) { add(t, db, numbered("k", many, 1)...) },
		"delayed": func(t *testing.T, db *gorm.DB) {
			require.NoError(t, addAfter(db, time.Hour, make([]outbox.Message, many)...))
			require.NoError(t, db.Exec("UPDATE applock_outbox SET not_before = 1, due_at = 1").Error)
		},
	} {
		t.Run(name, func(t *testing.T) {
			db := open(t, testdb.New(t, testdb.SQLite))
			fill(t, db)
			start(t, db, newInbox().deliver, outbox.PollInterval(time.Hour))
			awaitBacklog(t, db, 0, 0)
		})
	}
}

func TestStopHandsBackWhileEveryWorkerIsStuck(t *testing.T) {
	db, running, finish := open(t, testdb.New(t, testdb.SQLite)), newInbox(), make(chan struct{})
	defer close(finish)
	add(t, db, outbox.Message{ID: "stuck"}, outbox.Message{ID: "queued"})
	stop := start(t, db, func(_ context.Context, m outbox.Message) error {
		running <- m
		<-finish
		return nil
	}, outbox.Concurrency(1), outbox.Lease(time.Hour))
	receive(t, running)
	go stop()
	require.Eventually(t, func() bool { return stateOf(t, db, "queued")[0] == 0 }, patience, 10*time.Millisecond)
}

func TestLeaseOutlastsTheHandlersContext(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		const lease = 100 * time.Hour
		db, in := open(t, d), newInbox()
		for _, id := range []string{"taken over", "claimed", "follower"} {
			add(t, db, outbox.Message{ID: id, Key: "k"})
		}
		require.NoError(t, db.Exec("UPDATE applock_outbox SET lease = 42 WHERE seq = 1").Error)
		start(t, db, func(ctx context.Context, m outbox.Message) error {
			deadline, _ := ctx.Deadline()
			assert.Equal(t, lease/10*9, time.Until(deadline).Round(time.Hour), m.ID)
			assert.Equal(t, lease, time.Until(time.UnixMilli(stateOf(t, db, m.ID)[1])).Round(time.Hour), m.ID)
			return in.deliver(ctx, m)
		}, outbox.Lease(lease))
		in.ids(t, 3)
	})
}

func TestBusyRelayClaimsNoMore(t *testing.T) {
	d := testdb.New(t, testdb.SQLite)
	db, g := open(t, d), newGate()
	add(t, db, outbox.Message{})
	start(t, db, g.deliver, outbox.Concurrency(1), outbox.PollInterval(time.Millisecond))
	receive(t, g.inbox)
	add(t, db, outbox.Message{ID: "for another relay"})
	require.Never(t, func() bool { return stateOf(t, db, "for another relay")[0] != 0 }, 100*time.Millisecond, 10*time.Millisecond)
}

func TestDeadLetterIsRequeuedDuringDiscard(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		add(t, db, outbox.Message{ID: "a"})
		require.NoError(t, db.Exec("UPDATE applock_outbox SET due_at = NULL, attempts = 20").Error)
		requireCount(t, 0)(outbox.Discard(beforeFirst(t, d, "DELETE", func() error {
			_, err := outbox.Requeue(db, "a")
			return err
		}), "a"))
		awaitBacklog(t, db, 1, 0)
		require.Zero(t, stateOf(t, db, "a")[3], "the attempts start again")
	}, visibleSQL...)
}

func TestMessageThatWasTakenOverIsNoDeadLetter(t *testing.T) {
	db, reports := open(t, testdb.New(t, testdb.SQLite)), make(chan error, 100)
	require.NoError(t, db.Use(outbox.Hooks{Dead: func(context.Context, outbox.Table, string) { t.Error("it is counted as one") }}))
	add(t, db, outbox.Message{})
	start(t, db, func(context.Context, outbox.Message) error {
		assert.NoError(t, db.Exec("UPDATE applock_outbox SET lease = 42").Error)
		return outbox.Permanent(errDeclined)
	}, outbox.OnError(func(err error) { reports <- err }))
	require.ErrorIs(t, receive(t, reports), errDeclined)
	awaitBacklog(t, db, 1, 0)
}

// A lease with a negative token is a retry after a crash, so its end counts as a failure.
func TestAttemptsOfASuspect(t *testing.T) {
	for _, c := range []struct{ token, attempts, wantAttempt int }{{42, 0, 1}, {42, 2, 3}, {-42, 0, 2}, {-42, 1, 3}, {-42, 2, 0}} {
		db, got, reports := open(t, testdb.New(t, testdb.SQLite)), newDeliveries(), make(chan error, 100)
		add(t, db, outbox.Message{})
		require.NoError(t, db.Exec("UPDATE applock_outbox SET lease = ?, attempts = ?", c.token, c.attempts).Error)
		stop := start(t, db, got.deliver, outbox.MaxAttempts(3), outbox.PollInterval(time.Hour), outbox.OnError(func(err error) { reports <- err }))
		if c.wantAttempt == 0 {
			awaitBacklog(t, db, 0, 1)
		} else {
			require.Equal(t, c.wantAttempt, receive(t, got).Attempt, c)
		}
		stop()
		require.Empty(t, got, c)
		if c.token < 0 {
			require.ErrorContains(t, receive(t, reports), fmt.Sprintf("attempt %d of 3: its lease ended", c.attempts+1))
		}
		require.Empty(t, reports, c)
	}
}
