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

// The files in testdata are tables and rows as release 27e5a04 stores them. Never change them.
func TestStoredFormat(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		d.RunScript(t, "testdata/v1."+string(d.Engine)+".sql")
		d.RunScript(t, "testdata/v1.rows.sql")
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
		for range 3 {
			m := receive(t, in)
			delivered = append(delivered, [4]string{m.ID, m.Topic, m.Key, string(m.Payload)})
		}
		require.ElementsMatch(t, [][4]string{{"a", "no key", "", "{}"}, {"b", "failed once", "B", ""}, {"c", "lease expired", "C", ""}}, delivered)
		awaitBacklog(t, db, 2, 1)
		require.Empty(t, in)
	})
}

// Release 27e5a04 may run beside this one, so a row in each state must look as it does in testdata.
func TestStoredFormatIsWritten(t *testing.T) {
	type row struct {
		ID, Topic, MsgKey, Payload string
		Due, Delivered, Leased     bool
		Attempts                   int
		LastError                  *string
	}
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		d.RunScript(t, "testdata/v1."+string(d.Engine)+".sql")
		d.RunScript(t, "testdata/v1.rows.sql")
		db := open(t, d)
		// A time counts only if it is in Unix milliseconds: 13 digits.
		stored := func(id string) (r row) {
			require.NoError(t, db.Raw(`SELECT id, topic, msg_key, payload, attempts, last_error,
				CASE WHEN due_at BETWEEN 1000000000000 AND 9999999999999 THEN 1 WHEN due_at IS NULL THEN 0 ELSE 2 END AS due,
				CASE WHEN delivered_at BETWEEN 1000000000000 AND 9999999999999 THEN 1 WHEN delivered_at = 0 THEN 0 ELSE 2 END AS delivered,
				CASE WHEN lease IS NULL THEN 0 ELSE 1 END AS leased
				FROM applock_outbox WHERE created_at BETWEEN 1000000000000 AND 9999999999999 AND id = ?`, []byte(id)).Scan(&r).Error)
			require.Equal(t, id, r.ID)
			return r
		}
		released := map[string]row{}
		for _, id := range []string{"a", "b", "d", "f", "g"} {
			released[id] = stored(id)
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
