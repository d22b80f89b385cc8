package outbox_test

import (
	"context"
	"fmt"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

func TestPermanentMakesADeadLetterAtOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, reports := open(t, d), make(chan error, 100)
		add(t, db, outbox.Message{ID: "bad", Key: "k"}, outbox.Message{Key: "k"}, outbox.Message{ID: "fine"})
		start(t, db, func(_ context.Context, m outbox.Message) error {
			if m.ID == "fine" {
				return outbox.Permanent(outbox.RetryAfter(nil, time.Hour))
			}
			return fmt.Errorf("charge: %w", outbox.Permanent(errDeclined))
		}, outbox.OnError(func(err error) { reports <- err }))
		report := receive(t, reports)
		require.ErrorIs(t, report, errDeclined)
		require.ErrorContains(t, report, "message bad: attempt 1 of 1")
		awaitBacklog(t, db, 1, 1)
		letters, err := outbox.DeadLetters(db, 10)
		require.NoError(t, err)
		require.Equal(t, "bad 1 charge: declined", fmt.Sprint(letters[0].ID, " ", letters[0].Attempts, " ", letters[0].LastError))
	})
}

// dueIn is how long the only message waits, by its row.
func dueIn(t *testing.T, db *gorm.DB) time.Duration {
	var ms int64
	require.NoError(t, db.Raw("SELECT due_at - created_at FROM applock_outbox").Row().Scan(&ms))
	return time.Duration(ms) * time.Millisecond
}

func TestDelayAfterAFailure(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		const day = 24 * time.Hour
		db, reports, attempts := open(t, d), make(chan error, 100), make(chan int, 100)
		add(t, db, outbox.Message{})
		results := []error{outbox.RetryAfter(errDeclined, -day), errDeclined, outbox.RetryAfter(errDeclined, time.Hour), errDeclined, outbox.RetryAfter(errDeclined, 0)}
		start(t, db, func(ctx context.Context, _ outbox.Message) error {
			attempt := outbox.DeliveryOf(ctx).Attempt
			attempts <- attempt
			return results[attempt-1]
		}, outbox.MaxAttempts(len(results)), outbox.Backoff(day, 100*day), outbox.OnError(func(err error) { reports <- err }))
		require.ErrorContains(t, receive(t, reports), "attempt 1 of 5: declined")
		for _, between := range [][2]time.Duration{{day, 2 * day}, {time.Hour, time.Hour}, {4 * day, 8 * day}} {
			require.ErrorIs(t, receive(t, reports), errDeclined)
			require.GreaterOrEqual(t, dueIn(t, db), between[0])
			require.Less(t, dueIn(t, db), between[1]+5*time.Minute)
			require.NoError(t, db.Exec("UPDATE applock_outbox SET due_at = 1").Error)
		}
		awaitBacklog(t, db, 0, 1)
		for want := range results {
			require.Equal(t, want+1, receive(t, attempts))
		}
	})
}

func TestErrorThatIsANilPointer(t *testing.T) {
	db := open(t, testdb.New(t, testdb.SQLite))
	add(t, db, outbox.Message{})
	start(t, db, func(context.Context, outbox.Message) error { return (*url.Error)(nil) }, outbox.MaxAttempts(1))
	awaitBacklog(t, db, 0, 1)
}
