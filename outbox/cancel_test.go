package outbox_test

import (
	"context"
	"strconv"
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

func requireCancel(t *testing.T, want bool, db *gorm.DB, id string) {
	t.Helper()
	canceled, err := outbox.Cancel(db, id)
	require.NoError(t, err)
	require.Equal(t, want, canceled, id)
}

func TestCancelFreesTheKey(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		for _, key := range []string{"a", "b"} {
			require.NoError(t, addAfter(db, time.Hour, outbox.Message{ID: key, Key: key}))
			add(t, db, outbox.Message{ID: "behind " + key, Key: key})
		}
		add(t, db, outbox.Message{ID: "first"})
		start(t, db, in.deliver, outbox.PollInterval(time.Hour)) // so only Cancel can wake it
		require.Equal(t, "first", receive(t, in).ID)
		awaitBacklog(t, db, 4, 0)

		require.ErrorIs(t, db.Transaction(func(tx *gorm.DB) error {
			requireCancel(t, true, tx, "a")
			return errDeclined
		}), errDeclined)
		requireCancel(t, false, db.Session(&gorm.Session{DryRun: true}), "a")
		for _, id := range []string{"A", "a ", "missing", "first"} {
			requireCancel(t, false, db, id)
		}
		requireCancel(t, true, db, "a")
		requireCancel(t, false, db, "a")
		require.Equal(t, "behind a", receive(t, in).ID)
		awaitBacklog(t, db, 2, 0)

		require.NoError(t, applock.WithAppLock(db, "b", func(tx *gorm.DB) error {
			requireCancel(t, true, tx, "b")
			return outbox.AddAfter(tx, 2*time.Hour, outbox.Message{ID: "b"}) // the ID is free again
		}))
		require.Equal(t, "behind b", receive(t, in).ID)

		for _, id := range []string{"", "b\x00", strings.Repeat("b", 129)} {
			_, err := outbox.Cancel(db, id)
			require.ErrorIs(t, err, applock.ErrInvalid)
		}
	})
}

func TestCancelRefusesWhatAHandlerHasSeen(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, g := open(t, d), newGate()
		add(t, db, outbox.Message{ID: "interrupted"})
		stop := start(t, db, g.deliver)
		receive(t, g.inbox)
		requireCancel(t, false, db, "interrupted")
		stop()
		requireCancel(t, false, db, "interrupted")

		stop = start(t, db, func(context.Context, outbox.Message) error { return errDeclined }, outbox.MaxAttempts(1))
		awaitBacklog(t, db, 0, 1)
		stop()
		requireCancel(t, false, db, "interrupted")
		requireCount(t, 1)(outbox.Requeue(db, "interrupted"))
		require.NoError(t, db.Exec("UPDATE applock_outbox SET due_at = created_at").Error) // as after a step of the clock
		requireCancel(t, false, db, "interrupted")
		awaitBacklog(t, db, 1, 0)
	})
}

func TestClaimBetweenTheStatementsOfCancel(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, g, statements := open(t, d), newGate(), 0
		add(t, db, outbox.Message{ID: "a"})
		requireCancel(t, false, hooked(t, d, func(query string) error {
			if strings.Contains(query, "autocommit") {
				return nil
			}
			if statements++; statements == 2 {
				start(t, db, g.deliver)
				receive(t, g.inbox)
			}
			return nil
		}), "a")
		require.Equal(t, 2, statements)
	})
}

// The relay has read the message ahead, but has not claimed it.
func TestCancelInABusyKey(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		for n := range 7 {
			add(t, db, outbox.Message{ID: strconv.Itoa(n), Key: "k"})
		}
		start(t, db, func(ctx context.Context, m outbox.Message) error {
			if m.ID == "3" {
				canceled, err := outbox.Cancel(db, "4")
				assert.NoError(t, err)
				assert.True(t, canceled)
			}
			return in.deliver(ctx, m)
		})
		require.Equal(t, []string{"0", "1", "2", "3", "5", "6"}, in.ids(t, 6))
	})
}

func TestCancelThatRollsBackKeepsTheOrder(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in, polled := open(t, d), newInbox(), make(chan struct{})
		add(t, db, outbox.Message{ID: "1", Key: "k"}, outbox.Message{ID: "2", Key: "k"})
		tx := db.Begin()
		defer tx.Rollback()
		requireCancel(t, true, tx, "1")
		signal := sync.OnceFunc(func() { close(polled) })
		start(t, hooked(t, d, func(query string) error {
			if strings.Contains(query, "SET lease =") || strings.Contains(query, "@head") || query == "sp_executesql" {
				signal()
			}
			return nil
		}), in.deliver)
		receive(t, polled)
		require.NoError(t, tx.Rollback().Error)
		require.Equal(t, []string{"1", "2"}, in.ids(t, 2))
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

func TestCancelAfterTheServerRolledBack(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		add(t, db, outbox.Message{ID: "a"})
		tx := db.Begin()
		defer tx.Rollback()
		_, err := tx.Statement.ConnPool.ExecContext(t.Context(), "ROLLBACK")
		require.NoError(t, err)
		_, err = outbox.Cancel(tx, "a")
		require.ErrorContains(t, err, "ended the transaction")
		awaitBacklog(t, db, 1, 0)
	}, testdb.SQLite, testdb.MySQL)
}

// skipLocked are the engines whose relay can pass the row of an open Cancel. SQLite has one writer,
// and Babelfish ignores READPAST.
var skipLocked = []testdb.Engine{testdb.Postgres, testdb.MySQL}

// strictly fails the test at an error of the relay.
func strictly(t *testing.T) outbox.Option {
	return outbox.OnError(func(err error) { t.Error(err) })
}

// requireRelayMoves has two messages of another key delivered in turn, which takes a claim, a record
// and another claim.
func requireRelayMoves(t *testing.T, db *gorm.DB, in inbox) {
	t.Helper()
	for range 2 {
		add(t, db, outbox.Message{Key: "other"})
		require.Equal(t, "other", receive(t, in).Key)
	}
}

func TestOpenCancelDelaysOnlyItsKey(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		for _, c := range []struct {
			name   string
			before []string
			delay  time.Duration
			commit bool
		}{
			{name: "a head"},
			{name: "a head, for good", commit: true},
			{name: "the end of a delay", delay: time.Millisecond},
			{name: "read ahead", before: []string{"0", "1", "2"}},
			{name: "read ahead, for good", before: []string{"0", "1", "2"}, commit: true},
		} {
			t.Run(c.name, func(t *testing.T) {
				require.NoError(t, db.Exec("DELETE FROM applock_outbox").Error)
				for _, id := range c.before {
					add(t, db, outbox.Message{ID: id, Key: "k"})
				}
				require.NoError(t, addAfter(db, c.delay, outbox.Message{ID: "canceled", Key: "k"}))
				add(t, db, outbox.Message{ID: "behind", Key: "k"})
				tx, in := db.Begin(), newInbox()
				defer tx.Rollback()
				requireCancel(t, true, tx, "canceled")
				start(t, db, in.deliver, strictly(t))
				for _, id := range c.before {
					require.Equal(t, id, receive(t, in).ID)
				}
				requireRelayMoves(t, db, in)

				if c.commit {
					require.NoError(t, tx.Commit().Error)
				} else {
					require.NoError(t, tx.Rollback().Error)
					require.Equal(t, "canceled", receive(t, in).ID)
				}
				require.Equal(t, "behind", receive(t, in).ID)
			})
		}
	}, skipLocked...)
}

// A Cancel that comes too late can keep the claimed row locked: on MySQL if its snapshot is older
// than the claim, and on PostgreSQL if it had to wait for the claim.
func TestLateCancelDelaysOnlyItsKey(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		for _, result := range []error{nil, errDeclined} {
			require.NoError(t, db.Exec("DELETE FROM applock_outbox").Error)
			add(t, db, outbox.Message{ID: "late", Key: "k"}, outbox.Message{ID: "behind", Key: "k"})
			tx, g, failures := db.Begin(), newGate(), make(chan error, 100)
			defer tx.Rollback()
			var seq int64
			require.NoError(t, tx.Raw("SELECT MIN(seq) FROM applock_outbox").Scan(&seq).Error)
			stop := start(t, db, func(ctx context.Context, m outbox.Message) error {
				if err := g.deliver(ctx, m); m.ID != "late" || outbox.DeliveryOf(ctx).Attempt > 1 {
					return err
				}
				return result
			}, outbox.OnError(func(err error) { failures <- err }))
			require.Equal(t, "late", receive(t, g.inbox).ID)
			requireCancel(t, false, tx, "late")
			if d.Engine == testdb.Postgres {
				require.NoError(t, tx.Exec("SELECT 1 FROM applock_outbox WHERE seq = ? FOR UPDATE", seq).Error)
			}
			close(g.opened)
			requireRelayMoves(t, db, g.inbox)
			require.Empty(t, failures)

			require.NoError(t, tx.Commit().Error)
			if result != nil {
				require.ErrorIs(t, receive(t, failures), result)
				require.Equal(t, "late", receive(t, g.inbox).ID)
			}
			require.Equal(t, "behind", receive(t, g.inbox).ID) // long before the lease ends
			stop()
			require.Empty(t, failures)
		}
	}, skipLocked...)
}

// lockRow locks a message's row as a Cancel does that comes too late.
func lockRow(t *testing.T, db *gorm.DB, id string) *gorm.DB {
	t.Helper()
	var seq int64 // by its ID, MySQL could lock a gap too
	require.NoError(t, db.Raw("SELECT seq FROM applock_outbox WHERE id = ?", []byte(id)).Row().Scan(&seq))
	tx := db.Begin()
	t.Cleanup(func() { tx.Rollback() })
	require.NoError(t, tx.Exec("SELECT 1 FROM applock_outbox WHERE seq = ? FOR UPDATE", seq).Error)
	return tx
}

// The statement that records a message and claims the next can then do only the second.
func TestLockedRowInABusyKeyKeepsTheOrder(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, g := open(t, d), newGate()
		for _, id := range []string{"0", "1", "2", "locked", "4", "5"} {
			add(t, db, outbox.Message{ID: id, Key: "k"})
		}
		start(t, db, func(ctx context.Context, m outbox.Message) error {
			if m.ID == "locked" {
				return g.deliver(ctx, m)
			}
			return g.inbox.deliver(ctx, m)
		}, strictly(t))
		require.Equal(t, []string{"0", "1", "2", "locked"}, g.ids(t, 4))
		tx := lockRow(t, db, "locked")
		close(g.opened)
		requireRelayMoves(t, db, g.inbox)

		require.NoError(t, tx.Commit().Error)
		require.Equal(t, []string{"4", "5"}, g.ids(t, 2))
		awaitBacklog(t, db, 0, 0)
		require.Empty(t, g.inbox)
	}, skipLocked...)
}

func TestStopGivesUpOnlyTheResultOfALockedRow(t *testing.T) {
	db, in := open(t, testdb.New(t, testdb.Postgres)), newInbox()
	add(t, db, outbox.Message{ID: "locked"}, outbox.Message{ID: "slow"})
	reports, slow := make(chan error, 100), newGate()
	stop := start(t, db, func(ctx context.Context, m outbox.Message) error {
		if m.ID == "slow" {
			return slow.deliver(t.Context(), m)
		}
		in <- m
		<-ctx.Done()
		return nil
	}, outbox.OnError(func(err error) { reports <- err }))
	receive(t, in)
	receive(t, slow.inbox)
	lockRow(t, db, "locked")
	go stop()
	require.ErrorContains(t, receive(t, reports), "message locked: its result is not recorded")
	close(slow.opened)
	stop()
	awaitBacklog(t, db, 1, 0)
}

// A suspect's last attempt runs alone, but a result that waits for its row is no delivery.
func TestLockedRowDoesNotProlongALastAttempt(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		abandon := func(id string) {
			require.NoError(t, db.Transaction(func(tx *gorm.DB) error {
				require.NoError(t, outbox.Add(tx, outbox.Message{ID: id}))
				return tx.Exec("UPDATE applock_outbox SET lease = 42 WHERE id = ?", []byte(id)).Error
			}))
		}
		for _, lockedIsSuspect := range []bool{false, true} {
			require.NoError(t, db.Exec("DELETE FROM applock_outbox").Error)
			if lockedIsSuspect {
				abandon("locked")
			} else {
				add(t, db, outbox.Message{ID: "locked"})
			}
			g := newGate()
			stop := start(t, db, g.deliver, outbox.MaxAttempts(1), strictly(t))
			require.Equal(t, "locked", receive(t, g.inbox).ID)
			tx := lockRow(t, db, "locked")
			close(g.opened)
			abandon("suspect")
			require.Equal(t, "suspect", receive(t, g.inbox).ID)
			requireRelayMoves(t, db, g.inbox)

			require.NoError(t, tx.Commit().Error)
			awaitBacklog(t, db, 0, 0)
			stop()
		}
	}, skipLocked...)
}
