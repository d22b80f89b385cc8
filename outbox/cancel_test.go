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
