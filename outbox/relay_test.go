package outbox_test

import (
	"context"
	"errors"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

var errDeclined = errors.New("declined")

func TestRelaysShareWorkAndOneMessageAlwaysFails(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		const keys, depth, attempts, firstDelay = 300, 4, 4, 100 * time.Millisecond
		db := open(t, d)
		add(t, db, outbox.Message{Key: "bad"}, outbox.Message{Key: "bad", Topic: "behind"})
		add(t, db, numbered("k", keys, depth)...)
		add(t, db, make([]outbox.Message, keys)...)

		var mu sync.Mutex
		var failures []time.Time
		seen, next := map[string]int{}, map[string]int{}
		for range 3 {
			start(t, d.Open(t), func(_ context.Context, m outbox.Message) error {
				mu.Lock()
				defer mu.Unlock()
				if m.Key == "bad" {
					assert.Empty(t, m.Topic)
					failures = append(failures, time.Now())
					return errDeclined
				}
				if m.Key != "" {
					assert.Equal(t, strconv.Itoa(next[m.Key]), m.Topic, "key %s", m.Key)
					next[m.Key]++
				}
				seen[m.ID]++
				assert.Equal(t, 1, seen[m.ID], "delivered twice")
				return nil
			}, outbox.MaxAttempts(attempts), outbox.Backoff(firstDelay, time.Hour))
		}
		awaitBacklog(t, db, 1, 1)

		mu.Lock()
		defer mu.Unlock()
		require.Len(t, seen, keys*depth+keys)
		require.Len(t, failures, attempts)
		for i := range attempts - 1 {
			require.Greater(t, failures[i+1].Sub(failures[i]), firstDelay<<i/2-2*time.Millisecond)
		}
	})
}

func TestOrderOfWritersThatShareALock(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		const writers, each = 3, 10
		db, in := open(t, d), newInbox()
		var calls, written atomic.Int64
		for range 2 {
			start(t, d.Open(t), func(ctx context.Context, m outbox.Message) error {
				if calls.Add(1)%5 == 0 {
					return errDeclined
				}
				return in.deliver(ctx, m)
			})
		}
		next := func() outbox.Message { return outbox.Message{Key: "k", Topic: strconv.FormatInt(written.Add(1), 10)} }
		var running sync.WaitGroup
		for range writers {
			running.Go(func() {
				for range each {
					assert.NoError(t, applock.WithAppLock(db, "k", func(tx *gorm.DB) error { return outbox.Add(tx, next(), next()) }))
				}
			})
		}
		running.Wait()
		for n := range writers * each * 2 {
			require.Equal(t, strconv.Itoa(n+1), receive(t, in).Topic)
		}
	})
}

func TestTroubledKeysHoldUpNoOther(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		// More backlog, and more failing keys, than one poll reads.
		depth := 1000
		if d.Engine == testdb.MySQL {
			depth = 9000
		}
		add(t, db, numbered("fail deep", 1, depth)...)
		add(t, db, numbered("fail wide", 300, 1)...)
		add(t, db, outbox.Message{Key: "panic"}, outbox.Message{Key: "goexit"}, outbox.Message{Key: "slow"}, outbox.Message{Key: "fail"})
		// A collation would take the last three for "fail".
		good := numbered("good", 1, 5)
		good = append(good, outbox.Message{}, outbox.Message{Key: "FAIL"}, outbox.Message{Key: "fail "}, outbox.Message{Key: "faíl"})
		add(t, db, good...)

		start(t, db, func(ctx context.Context, m outbox.Message) error {
			switch {
			case m.Key == "panic":
				panic("oops")
			case m.Key == "goexit":
				runtime.Goexit()
			case m.Key == "slow":
				<-ctx.Done()
				return ctx.Err()
			case strings.HasPrefix(m.Key, "fail") && m.Key != "fail ":
				return errDeclined
			}
			return in.deliver(ctx, m)
		}, outbox.Concurrency(2), outbox.Lease(time.Hour), outbox.Backoff(time.Hour, time.Hour), outbox.OnError(func(error) {}))
		in.ids(t, len(good))
		awaitBacklog(t, db, int64(depth)+304, 0)
	})
}

func TestOpenTransactionHoldsUpNoOtherKey(t *testing.T) {
	// SQLite has one writer at a time.
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		add(t, db, outbox.Message{ID: "before", Key: "a"})
		long := db.Begin()
		defer long.Rollback()
		require.NoError(t, outbox.Add(long, outbox.Message{ID: "late", Key: "b"}, outbox.Message{ID: "late, no key"}))
		add(t, db, outbox.Message{ID: "after", Key: "c"}, outbox.Message{ID: "no key"}, outbox.Message{ID: "bad", Key: "d"})

		start(t, db, func(ctx context.Context, m outbox.Message) error {
			if m.ID == "bad" {
				return errDeclined
			}
			return in.deliver(ctx, m)
		}, outbox.MaxAttempts(2))
		require.ElementsMatch(t, []string{"before", "after", "no key"}, in.ids(t, 3))
		awaitBacklog(t, db, 0, 1)

		ctx, cancel := context.WithTimeout(t.Context(), patience/4)
		defer cancel()
		require.NoError(t, outbox.Migrate(db.WithContext(ctx)))
		requireCount(t, 3)(outbox.Purge(db.WithContext(ctx), 0))
		requireCount(t, 1)(outbox.Discard(db.WithContext(ctx), "bad", "late"))

		// These are older than all that was delivered, so a high-water mark would lose them.
		require.NoError(t, long.Commit().Error)
		require.ElementsMatch(t, []string{"late", "late, no key"}, in.ids(t, 2))
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

// The open transaction stands for a relay's claim that is under way.
func TestBacklogCountsAMessageThatIsBeingClaimed(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		add(t, db, outbox.Message{})
		claim := db.Begin()
		defer claim.Rollback()
		require.NoError(t, claim.Exec("UPDATE applock_outbox SET lease = 42").Error)
		require.NoError(t, outbox.Add(claim, outbox.Message{Topic: "not committed"}))

		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		stats, err := outbox.Backlog(db.WithContext(ctx))
		require.NoError(t, err)
		require.EqualValues(t, 1, stats.Pending)
	})
}

func TestConnectionLeftAtSerializable(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		if d.Babelfish {
			t.Skip("Babelfish has no SERIALIZABLE")
		}
		db, in := open(t, d), newInbox()
		add(t, db, append(numbered("k", 2, 2), outbox.Message{})...)
		long := db.Begin()
		defer long.Rollback()
		require.NoError(t, outbox.Add(long, outbox.Message{Key: "k"}, outbox.Message{}))

		single := d.Open(t)
		pool, err := single.DB()
		require.NoError(t, err)
		pool.SetMaxOpenConns(1)
		require.NoError(t, single.Exec(map[testdb.Engine]string{
			testdb.Postgres:  "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE",
			testdb.MySQL:     "SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE",
			testdb.SQLServer: "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
		}[d.Engine]).Error)
		start(t, single, func(ctx context.Context, m outbox.Message) error {
			// This would wait for ever if the relay kept its connection during a delivery.
			return errors.Join(pool.PingContext(ctx), in.deliver(ctx, m))
		}, outbox.OnError(func(err error) { t.Error(err) }))
		in.ids(t, 5)
		awaitBacklog(t, single, 0, 0)
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

func TestLateRelayCannotOverwriteItsSuccessor(t *testing.T) {
	for name, late := range map[string]error{"success": nil, "failure": errDeclined} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testdb.Each(t, func(t *testing.T, d *testdb.Database) {
				db := open(t, d)
				add(t, db, outbox.Message{Key: "k"})
				begun, resume, recorded := newInbox(), make(chan struct{}), make(chan struct{}, 10)
				stopLate := start(t, db, func(ctx context.Context, m outbox.Message) error {
					begun <- m // at once, so that the successor is ready before a second lease ends the attempt
					<-ctx.Done()
					select {
					case <-resume:
					case <-t.Context().Done():
					}
					return late
				}, outbox.Lease(2*time.Second), outbox.MaxAttempts(1), outbox.OnError(func(err error) {
					if errors.Is(err, errDeclined) {
						recorded <- struct{}{}
					}
				}))
				first := receive(t, begun)

				taken, finish := newInbox(), make(chan struct{})
				start(t, db, func(ctx context.Context, m outbox.Message) error {
					taken <- m
					select {
					case <-finish:
					case <-ctx.Done():
					}
					return errors.New("the successor's")
				}, outbox.MaxAttempts(1))
				require.Equal(t, first.ID, receive(t, taken).ID)

				close(resume)
				if late != nil {
					receive(t, recorded)
				}
				stopLate()
				close(finish)
				awaitBacklog(t, db, 0, 1)
				letters, err := outbox.DeadLetters(db, 1)
				require.NoError(t, err)
				require.Equal(t, "the successor's", letters[0].LastError)
				require.Empty(t, begun, "the late relay took its own message again")
			})
		})
	}
}

func TestQueuedMessageIsNotStartedLateInItsLease(t *testing.T) {
	db := open(t, testdb.New(t, testdb.SQLite))
	add(t, db, outbox.Message{Key: "a slow one"}, outbox.Message{Key: "b"})
	const lease = time.Second
	left := make(chan time.Duration, 1)
	start(t, db, func(ctx context.Context, m outbox.Message) error {
		if deadline, _ := ctx.Deadline(); m.Key == "b" {
			left <- time.Until(deadline)
			return nil
		}
		<-ctx.Done()
		return ctx.Err()
	}, outbox.Concurrency(1), outbox.Lease(lease), outbox.MaxAttempts(1))
	require.Greater(t, receive(t, left), lease/4)
	awaitBacklog(t, db, 0, 1)
}

func TestStopHandsBackItsClaims(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, running, in := open(t, d), newInbox(), newInbox()
		add(t, db, numbered("k", 10, 1)...)
		stop := start(t, db, func(ctx context.Context, m outbox.Message) error {
			running <- m
			<-ctx.Done()
			if m.Key == "k0" {
				return nil
			}
			return ctx.Err()
		}, outbox.Concurrency(3), outbox.Lease(time.Hour), outbox.MaxAttempts(1))
		running.ids(t, 3)
		stop()
		require.Empty(t, running, "more than 3 ran at once")
		awaitBacklog(t, db, 9, 0)
		start(t, db, in.deliver)
		in.ids(t, 9)
	})
}

func TestStopRecordsWithoutWaitingForASlowHandler(t *testing.T) {
	db, running := open(t, testdb.New(t, testdb.SQLite)), newInbox()
	add(t, db, outbox.Message{Key: "slow"}, outbox.Message{Key: "quick"})
	finish := make(chan struct{})
	defer close(finish)
	stop := start(t, db, func(ctx context.Context, m outbox.Message) error {
		running <- m
		<-ctx.Done()
		if m.Key == "slow" {
			<-finish
		}
		return nil
	})
	running.ids(t, 2)
	go stop()
	// Left unrecorded, the quick one would be sent again when its lease ends.
	awaitBacklog(t, db, 1, 0)
}

func TestStopRecordsAfterALostConnection(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, running := open(t, d), newInbox()
		add(t, db, outbox.Message{})
		proxied, proxy := d.Proxied(t)
		stop := start(t, proxied.Open(t), func(ctx context.Context, m outbox.Message) error {
			running <- m
			<-ctx.Done()
			proxy.Cut()
			return nil
		}, outbox.Concurrency(1))
		receive(t, running)
		stop()
		stats, err := outbox.Backlog(db)
		require.NoError(t, err)
		require.Zero(t, stats.Pending)
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

func TestErrorThatTheCharacterSetCannotHold(t *testing.T) {
	d := testdb.New(t, testdb.MySQL)
	db := open(t, d)
	add(t, db, outbox.Message{})
	narrow := d.Open(t)
	pool, err := narrow.DB()
	require.NoError(t, err)
	pool.SetMaxOpenConns(1)
	require.NoError(t, narrow.Exec("SET NAMES utf8mb3").Error)
	reports := make(chan error, 100)
	start(t, narrow, func(context.Context, outbox.Message) error { return errors.New("no \U0001F4B3") },
		outbox.MaxAttempts(1), outbox.OnError(func(err error) { reports <- err }))
	require.ErrorContains(t, receive(t, reports), "attempt 1 of 1")
	letters, err := outbox.DeadLetters(db, 1)
	require.NoError(t, err)
	require.Contains(t, letters[0].LastError, "no ?")
}

// A server's "user options" can turn row counts off for every session.
func TestSessionWithoutRowCounts(t *testing.T) {
	d := testdb.New(t, testdb.SQLServer)
	db, in := open(t, d), newInbox()
	add(t, db, outbox.Message{Key: "k"})
	require.NoError(t, d.Open(t).Connection(func(conn *gorm.DB) error {
		_, err := conn.Statement.ConnPool.ExecContext(t.Context(), "SET NOCOUNT ON")
		require.NoError(t, err)
		stop := start(t, conn, in.deliver)
		defer stop()
		receive(t, in)
		stop()
		requireCount(t, 1)(outbox.Purge(conn, 0))
		return nil
	}))
}

func TestRunLeavesNoGoroutine(t *testing.T) {
	db, in := open(t, testdb.New(t, testdb.SQLite)), newInbox()
	add(t, db, outbox.Message{})
	before := goleak.IgnoreCurrent()
	stop := start(t, db, in.deliver)
	receive(t, in)
	stop()
	goleak.VerifyNone(t, before)
}

func TestRunRefusesBadArguments(t *testing.T) {
	db, in := open(t, testdb.New(t, testdb.SQLite)), newInbox()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for cause, relay := range map[string]*outbox.Relay{
		"not open":        outbox.NewRelay(nil, in.deliver),
		"function is nil": outbox.NewRelay(db, nil),
		"nil outbox":      outbox.NewRelay(db, in.deliver, nil),
		"Concurrency(0)":  outbox.NewRelay(db, in.deliver, outbox.Concurrency(0)),
		"MaxAttempts(0)":  outbox.NewRelay(db, in.deliver, outbox.MaxAttempts(0)),
		"Lease(1ms)":      outbox.NewRelay(db, in.deliver, outbox.Lease(time.Millisecond)),
		"PollInterval":    outbox.NewRelay(db, in.deliver, outbox.PollInterval(0)),
		"Backoff":         outbox.NewRelay(db, in.deliver, outbox.Backoff(time.Hour, time.Second)),
		`table "a-b"`:     outbox.Table("a-b").NewRelay(db, in.deliver),
	} {
		err := relay.Run(ctx)
		require.ErrorIs(t, err, applock.ErrInvalid)
		require.ErrorContains(t, err, cause)
	}
}

func TestPanicInOnErrorStopsTheRelay(t *testing.T) {
	for name, deliver := range map[string]handler{
		"a failure":          func(context.Context, outbox.Message) error { return errDeclined },
		"an overdue handler": nil, // which a worker reports
	} {
		t.Run(name, func(t *testing.T) {
			db, reported := open(t, testdb.New(t, testdb.SQLite)), make(chan struct{})
			add(t, db, outbox.Message{})
			if deliver == nil {
				deliver = func(ctx context.Context, _ outbox.Message) error {
					<-reported
					return ctx.Err()
				}
			}
			signal := sync.OnceFunc(func() { close(reported) })
			relay := outbox.NewRelay(db, deliver, outbox.Lease(500*time.Millisecond), outbox.OnError(func(error) {
				signal()
				panic("oops")
			}))
			before := goleak.IgnoreCurrent()
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			require.PanicsWithValue(t, "oops", func() { _ = relay.Run(ctx) })
			require.NoError(t, ctx.Err())
			goleak.VerifyNone(t, before)
			var leased int
			require.NoError(t, db.Raw("SELECT COUNT(lease) FROM applock_outbox").Scan(&leased).Error)
			require.Zero(t, leased)
		})
	}
}

func TestPoolWithoutAutocommit(t *testing.T) {
	d := testdb.New(t, testdb.MySQL)
	manual := *d
	manual.DSN += "&autocommit=0"
	db, in := manual.Open(t), newInbox()
	require.NoError(t, outbox.Migrate(db))
	other := open(t, d)
	pool, err := db.DB()
	require.NoError(t, err)
	pool.SetMaxOpenConns(1)
	var seen int64
	require.NoError(t, db.Table("applock_outbox").Count(&seen).Error) // which leaves a snapshot open

	stop := start(t, db, func(ctx context.Context, m outbox.Message) error {
		if m.Topic == "bad" {
			return errDeclined
		}
		return in.deliver(ctx, m)
	}, outbox.MaxAttempts(1))
	for range 3 {
		add(t, other, numbered("k", 1, 3)...)
		in.ids(t, 3)
		awaitBacklog(t, other, 0, 0)
	}
	add(t, other, outbox.Message{ID: "a", Topic: "bad"}, outbox.Message{ID: "b", Topic: "bad"})
	awaitBacklog(t, other, 0, 2)
	stop()
	require.Empty(t, in)

	requireCount(t, 1)(outbox.Requeue(db, "a"))
	awaitBacklog(t, other, 1, 1)
	requireCount(t, 1)(outbox.Discard(db, "b"))
	awaitBacklog(t, other, 1, 0)
	requireCount(t, 9)(outbox.Purge(db, 0))
	require.NoError(t, other.Table("applock_outbox").Count(&seen).Error)
	require.EqualValues(t, 1, seen)
	for pending := range int64(2) {
		awaitBacklog(t, db, 1+pending, 0)
		add(t, other, outbox.Message{})
	}
	var autocommit int
	require.NoError(t, db.Raw("SELECT @@autocommit").Scan(&autocommit).Error)
	require.Zero(t, autocommit)
}
