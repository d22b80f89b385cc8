package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

const (
	poisonAttempts = 2
	exitPoisoned   = 3
)

// runPoisoned is a relay whose process a message with the topic "poison" ends. It returns once
// nothing is pending.
func runPoisoned(db *gorm.DB) error {
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		defer stop()
		for stats, err := outbox.Backlog(db); err != nil || stats.Pending > 0; stats, err = outbox.Backlog(db) {
			time.Sleep(20 * time.Millisecond)
		}
	}()
	return outbox.NewRelay(db, func(_ context.Context, m outbox.Message) error {
		if m.Topic == "poison" {
			os.Exit(exitPoisoned)
		}
		time.Sleep(5 * time.Millisecond) // to be in flight when the process ends
		return nil
	}, outbox.Lease(time.Second), outbox.PollInterval(10*time.Millisecond), outbox.MaxAttempts(poisonAttempts)).Run(ctx)
}

func TestMessageThatKillsItsRelay(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		add(t, db, numbered("a", 5, 3)...)
		add(t, db, outbox.Message{ID: "poison 1", Topic: "poison", Key: "b"}, outbox.Message{}, outbox.Message{ID: "poison 2", Topic: "poison"})
		add(t, db, numbered("c", 5, 3)...)
		ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
		defer cancel()
		for deaths := 0; ; deaths++ {
			require.LessOrEqual(t, deaths, 2*(poisonAttempts+1))
			child := exec.CommandContext(ctx, os.Args[0])
			child.Env = append(os.Environ(), "OUTBOX_TEST_ROLE=poisoned", "OUTBOX_TEST_ENGINE="+string(d.Engine), "OUTBOX_TEST_DSN="+d.DSN)
			_, err := child.StdinPipe()
			require.NoError(t, err)
			if output, _ := child.CombinedOutput(); child.ProcessState.ExitCode() != exitPoisoned {
				require.Contains(t, string(output), "ended: <nil>")
				break
			}
		}
		letters, err := outbox.DeadLetters(db, 100)
		require.NoError(t, err)
		require.Len(t, letters, 2)
		for _, letter := range letters {
			require.Equal(t, "poison", letter.Topic)
			require.Equal(t, poisonAttempts, letter.Attempts)
			require.Contains(t, letter.LastError, "without a result")
		}
	})
}

func TestLastAttemptOfASuspectRunsAlone(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		add(t, db, outbox.Message{Topic: "suspect"}, outbox.Message{Topic: "suspect", Key: "s"})
		require.NoError(t, db.Exec("UPDATE applock_outbox SET lease = 42").Error)
		add(t, db, numbered("k", 4, 10)...)
		var running, started atomic.Int64
		start(t, db, func(_ context.Context, m outbox.Message) error {
			beside, n := running.Add(1)-1, started.Add(1)
			defer running.Add(-1)
			time.Sleep(20 * time.Millisecond) // for another to start, if it can
			if m.Topic == "suspect" {
				assert.Zero(t, beside+started.Load()-n)
			}
			return nil
		}, outbox.MaxAttempts(1))
		awaitBacklog(t, db, 0, 0)
		require.EqualValues(t, 42, started.Load())
	})
}

func TestSuspectsDoNotWaitBehindABacklog(t *testing.T) {
	const suspects, backlog = 8, 2000
	db := open(t, testdb.New(t, testdb.SQLite))
	add(t, db, slices.Repeat([]outbox.Message{{Topic: "suspect"}}, suspects)...)
	require.NoError(t, db.Exec("UPDATE applock_outbox SET lease = 42").Error)
	add(t, db, make([]outbox.Message, backlog)...)
	var others atomic.Int64
	retried := make(chan int64, suspects)
	start(t, db, func(_ context.Context, m outbox.Message) error {
		if m.Topic == "suspect" {
			retried <- others.Load()
		} else {
			others.Add(1)
			time.Sleep(20 * time.Millisecond) // so that the workers are busy
		}
		return nil
	}, outbox.Concurrency(2))
	for range suspects {
		require.Less(t, receive(t, retried), int64(backlog/2), "each waits for a whole batch of the others")
	}
}

func TestHandlerThatNeverReturns(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in, reports := open(t, d), newInbox(), make(chan error, 1000)
		add(t, db, outbox.Message{ID: "stuck", Key: "a"}, outbox.Message{ID: "sound", Key: "b"})
		stop := start(t, db, func(ctx context.Context, m outbox.Message) error {
			if m.ID == "stuck" {
				<-t.Context().Done()
			}
			return in.deliver(ctx, m)
		}, outbox.Concurrency(1), outbox.Lease(time.Second), outbox.MaxAttempts(2), outbox.OnError(func(err error) { reports <- err }))
		awaitBacklog(t, db, 0, 1)
		stop()
		require.Equal(t, []string{"sound"}, in.ids(t, len(in)))
		var all error
		for range len(reports) {
			all = errors.Join(all, <-reports)
		}
		require.ErrorContains(t, all, "message stuck: the handler has not returned")
		require.ErrorContains(t, all, "message stuck: attempt 2 of 2: the handler ignored its context")
	})
}

func TestLeaseTooShortForAClaimIsReported(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		add(t, open(t, d), outbox.Message{})
		proxied, proxy := d.Proxied(t)
		db, in, reports := proxied.Open(t), newInbox(), make(chan error, 1000)
		proxy.SetLatency(30 * time.Millisecond)
		start(t, db, in.deliver, outbox.Lease(100*time.Millisecond), outbox.OnError(func(err error) { reports <- err }))
		require.ErrorContains(t, receive(t, reports), "over half of Lease(100ms)")
		require.Empty(t, in)
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

// Reading ahead must not let a message start before the last is recorded, or after a failure.
func TestBusyKeyRecordsEachBeforeTheNext(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		add(t, db, numbered("k", 1, 30)...)
		var failed atomic.Bool
		start(t, db, func(ctx context.Context, m outbox.Message) error {
			var delivered, leased int
			assert.NoError(t, db.Raw("SELECT COUNT(NULLIF(delivered_at, 0)), COUNT(lease) FROM applock_outbox").Row().Scan(&delivered, &leased))
			assert.Equal(t, m.Topic+" 1", fmt.Sprint(delivered, leased))
			if m.Topic == "10" && !failed.Swap(true) {
				return errDeclined
			}
			return in.deliver(ctx, m)
		})
		for n := range 30 {
			require.Equal(t, fmt.Sprint(n), receive(t, in).Topic)
		}
	})
}

func TestBusyKeyStopsWhenItIsTakenOver(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		add(t, db, numbered("k", 1, 10)...)
		stop := start(t, db, func(ctx context.Context, m outbox.Message) error {
			if m.Topic == "4" {
				assert.NoError(t, db.Exec("UPDATE applock_outbox SET lease = 42 WHERE lease IS NOT NULL").Error)
				add(t, db, outbox.Message{Topic: "end"})
			}
			return in.deliver(ctx, m)
		}, outbox.Concurrency(1), outbox.PollInterval(200*time.Millisecond))
		var topics []string
		for range 6 {
			topics = append(topics, receive(t, in).Topic)
		}
		awaitBacklog(t, db, 6, 0)
		stop()
		require.Equal(t, "0 1 2 3 4 end", strings.Join(topics, " "))
		require.Empty(t, in)
		var leased int
		require.NoError(t, db.Raw("SELECT COUNT(lease) FROM applock_outbox").Row().Scan(&leased))
		require.Equal(t, 1, leased, "the follower was not given back")
	})
}

func TestBusyKeyHoldsUpNoOther(t *testing.T) {
	db, in := open(t, testdb.New(t, testdb.SQLite)), newInbox()
	add(t, db, numbered("k", 1, 200)...)
	start(t, db, func(ctx context.Context, m outbox.Message) error {
		if m.Topic == "5" {
			add(t, db, outbox.Message{Key: "other"})
		}
		time.Sleep(2 * time.Millisecond) // so that many polls fall into the backlog
		return in.deliver(ctx, m)
	}, outbox.Concurrency(1))
	for m := receive(t, in); m.Key != "other"; m = receive(t, in) {
		require.NotEqual(t, "100", m.Topic)
	}
}

func TestTwoRelaysNeverTakeOneMessageOver(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, first, second := open(t, d), newGate(), newGate()
		add(t, db, outbox.Message{ID: "a"}, outbox.Message{ID: "b"})
		require.NoError(t, db.Exec("UPDATE applock_outbox SET lease = 42").Error)
		stopFirst := start(t, db, first.deliver, outbox.Concurrency(1))
		require.Equal(t, "a", receive(t, first.inbox).ID) // and it has noted b for its next turn
		start(t, d.Open(t), second.deliver, outbox.Concurrency(1))
		require.Equal(t, "b", receive(t, second.inbox).ID)

		leaseOfB := func() (lease *int64) {
			require.NoError(t, db.Raw("SELECT lease FROM applock_outbox WHERE id = ?", []byte("b")).Row().Scan(&lease))
			return lease
		}
		before := leaseOfB()
		close(first.opened)
		awaitBacklog(t, db, 1, 0)
		stopFirst() // which finishes the step that recorded a
		require.Empty(t, first.inbox)
		require.Equal(t, before, leaseOfB())
	})
}

// Two older messages of the key appear between a claim and its read-ahead, as after a slow commit.
func TestReadAheadKeepsTheOrderOfALateCommit(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		add(t, db, outbox.Message{ID: "late 1", Key: "k"}, outbox.Message{ID: "late 2", Key: "k"})
		require.NoError(t, db.Exec("UPDATE applock_outbox SET delivered_at = 1").Error)
		add(t, db, outbox.Message{ID: "1", Key: "k"}, outbox.Message{ID: "2", Key: "k"}, outbox.Message{ID: "3", Key: "k"})
		start(t, beforeFirst(t, d, " AND msg_key BETWEEN ", func() error {
			return db.Exec("UPDATE applock_outbox SET delivered_at = 0 WHERE delivered_at = 1").Error
		}), in.deliver)
		require.Equal(t, []string{"1", "2", "late 1", "late 2", "3"}, in.ids(t, 5))
	})
}
