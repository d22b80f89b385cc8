package main

import (
	"context"
	"encoding/json"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/outbox"
)

// relayUntil runs a relay until the backlog has so many pending messages and dead letters.
func (o operator) relayUntil(table outbox.Table, pending, dead int64, handle func(context.Context, outbox.Message) error) {
	db := o.pool()
	ctx, stop := context.WithCancel(o.Context())
	ended := make(chan error)
	go func() { ended <- table.NewRelay(db, handle).Run(ctx) }()
	assert.Eventually(o, func() bool {
		stats, err := table.Backlog(db)
		return err == nil && stats.Pending == pending && stats.Dead == dead
	}, patience, 10*time.Millisecond)
	stop()
	require.NoError(o, <-ended)
}

func TestDeadLettersAreListedRequeuedAndDiscarded(t *testing.T) {
	onEachServer(t, func(o operator) {
		const table outbox.Table = "events"
		on := func(command string, args ...string) result {
			return o.applock(append([]string{command, "-table", string(table)}, args...)...)
		}
		missing := on("backlog")
		assert.Equal(o, exitFailure, missing.code)
		assert.Contains(o, missing.stderr, table)

		db := o.pool()
		require.NoError(o, table.Migrate(db))
		require.NoError(o, db.Transaction(func(tx *gorm.DB) error {
			return table.Add(tx, outbox.Message{ID: "a'1", Topic: "paid", Key: "a", Payload: []byte{0, 255}},
				outbox.Message{ID: "-b1", Key: "b"}, outbox.Message{ID: "b2", Key: "b"})
		}))
		o.relayUntil(table, 1, 2, func(context.Context, outbox.Message) error { return outbox.Permanent(errors.New("no\n\x1b[2J")) })

		assert.Regexp(o, `^PENDING +DEAD +AGE\n1 +2 +\S+s\n$`, on("backlog").stdout)
		assert.Regexp(o, `^{"pending":1,"dead":2,"age_seconds":[\d.]+}\n$`, on("backlog", "-json").stdout)
		assert.Regexp(o, `^ID .*\na'1 +paid +a +\S+Z +1 +no\\u000a\\u001b\[2J\n-b1 +- +b .*\n$`, on("dead").stdout)
		first := on("dead", "-json", "-limit", "1")
		assert.Contains(o, first.stderr, "-limit")
		var rows []deadRow
		require.NoError(o, json.Unmarshal([]byte(first.stdout), &rows))
		require.Len(o, rows, 1)
		assert.Equal(o, []byte{0, 255}, rows[0].Payload)

		assert.Equal(o, result{stdout: "Requeued 1.\n"}, on("requeue", "a'1", "a'1"))
		assert.Equal(o, result{exitFailure, "Discarded 1.\n", "applock: no dead letter in events for 1 of the 2 IDs\n"}, on("discard", "b2", "--", "-b1"))
		assert.Equal(o, result{stdout: "[]\n"}, on("dead", "-json"))
		delivered := make(chan string, 3)
		o.relayUntil(table, 0, 0, func(_ context.Context, m outbox.Message) error { delivered <- m.ID; return nil })
		require.Len(o, delivered, 2)
		assert.ElementsMatch(o, []string{"a'1", "b2"}, []string{<-delivered, <-delivered})
	})
}
