package outbox_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

// The files in testdata are tables and rows as the releases store them, with the times moved back:
// v1 is 27e5a04, and v2 is ff9a79f. Never change them.
func createReleased(t *testing.T, d *testdb.Database, release string) {
	d.RunScript(t, "testdata/"+release+"."+string(d.Engine)+".sql")
}

func TestStoredFormat(t *testing.T) { requireStoredFormat(t, "v1", 2) }

func TestStoredFormatV2(t *testing.T) {
	requireStoredFormat(t, "v2", 4, [4]string{"j", "delay over", "J", ""})
}

func requireStoredFormat(t *testing.T, release string, waiting int64, alsoDue ...[4]string) {
	due := append(alsoDue, [4]string{"a", "no key", "", "{}"}, [4]string{"b", "failed once", "B", ""}, [4]string{"c", "lease expired", "C", ""})
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		createReleased(t, d, release)
		d.RunScript(t, "testdata/"+release+".rows.sql")
		db, in := open(t, d), newInbox()

		added := time.UnixMilli(1700000000000)
		stats, err := outbox.Backlog(db)
		require.NoError(t, err)
		require.InDelta(t, time.Since(added), stats.Age, float64(time.Minute))
		letters, err := outbox.DeadLetters(db, 10)
		require.NoError(t, err)
		require.Equal(t, []outbox.DeadLetter{{
			Message: outbox.Message{ID: "d", Topic: "dead", Key: "D", Payload: []byte{0, 255}},
			Added:   added, Attempts: 20, LastError: "declined",
		}}, letters)

		for _, age := range []time.Duration{time.Since(added) + time.Hour, time.Hour} {
			purged, err := outbox.Purge(db, age)
			require.NoError(t, err)
			require.Equal(t, age == time.Hour, purged == 1)
		}

		start(t, db, in.deliver)
		var delivered [][4]string
		for range due {
			m := receive(t, in)
			delivered = append(delivered, [4]string{m.ID, m.Topic, m.Key, string(m.Payload)})
		}
		require.ElementsMatch(t, due, delivered)
		awaitBacklog(t, db, waiting, 1)
		require.Empty(t, in)
	})
}

func TestStoredFormatIsWritten(t *testing.T) { requireWrittenAs(t, "v1") }

func TestStoredFormatV2IsWritten(t *testing.T) { requireWrittenAs(t, "v2") }

// A release may run beside this one, so a row in each state must look as it does in testdata.
func requireWrittenAs(t *testing.T, release string) {
	type row struct {
		ID, Topic, MsgKey, Payload        string
		Due, Delivered, Leased, IsDelayed bool
		Attempts                          int
		LastError                         *string
	}
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		createReleased(t, d, release)
		d.RunScript(t, "testdata/"+release+".rows.sql")
		db := open(t, d)
		// A time counts only if it is in Unix milliseconds: 13 digits.
		stored := func(id string) (r row) {
			require.NoError(t, db.Raw(`SELECT id, topic, msg_key, payload, attempts, last_error,
				CASE WHEN due_at BETWEEN 1000000000000 AND 9999999999999 THEN 1 WHEN due_at IS NULL THEN 0 ELSE 2 END AS due,
				CASE WHEN delivered_at BETWEEN 1000000000000 AND 9999999999999 THEN 1 WHEN delivered_at = 0 THEN 0 ELSE 2 END AS delivered,
				CASE WHEN lease IS NULL THEN 0 ELSE 1 END AS leased,
				CASE WHEN not_before = due_at THEN 1 WHEN not_before = 0 THEN 0 ELSE 2 END AS is_delayed
				FROM applock_outbox WHERE created_at BETWEEN 1000000000000 AND 9999999999999 AND id = ?`, []byte(id)).Scan(&r).Error)
			require.Equal(t, id, r.ID)
			return r
		}
		released := map[string]row{}
		for _, id := range []string{"a", "b", "d", "f", "g"} {
			released[id] = stored(id)
		}
		if release != "v1" {
			delayed := stored("h")
			require.NoError(t, db.Exec("DELETE FROM applock_outbox").Error)
			require.NoError(t, addAfter(db, time.Hour, outbox.Message{ID: "h", Topic: delayed.Topic, Key: delayed.MsgKey}))
			require.Equal(t, delayed, stored("h"))
		}
		require.NoError(t, db.Exec("DELETE FROM applock_outbox").Error)
		addAgain := func(id string) {
			r := released[id]
			add(t, db, outbox.Message{ID: id, Topic: r.Topic, Key: r.MsgKey, Payload: []byte(r.Payload)})
		}
		fail := func(text string) handler {
			return func(context.Context, outbox.Message) error { return errors.New(text) }
		}

		addAgain("d")
		stop := start(t, db, fail("declined"), outbox.MaxAttempts(20))
		awaitBacklog(t, db, 0, 1)
		stop()

		addAgain("g")
		stop = start(t, db, newInbox().deliver)
		awaitBacklog(t, db, 0, 1)
		stop()

		addAgain("b")
		failed := make(chan error, 1)
		stop = start(t, db, fail("timeout"), outbox.Backoff(time.Hour, time.Hour), outbox.OnError(func(err error) { failed <- err }))
		require.ErrorContains(t, receive(t, failed), "timeout")
		stop()

		addAgain("f")
		in := newInbox()
		stop = start(t, db, func(ctx context.Context, m outbox.Message) error {
			in <- m
			<-ctx.Done()
			return ctx.Err()
		})
		receive(t, in)
		require.Equal(t, released["f"], stored("f"))
		stop()

		addAgain("a")
		for _, id := range []string{"a", "b", "d", "g"} {
			require.Equal(t, released[id], stored(id))
		}
	})
}
