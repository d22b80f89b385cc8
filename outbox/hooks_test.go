package outbox_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

func TestHooks(t *testing.T) {
	type key struct{}
	db, calls := open(t, testdb.New(t, testdb.SQLite)), make(chan string, 100)
	note := func(parts ...any) { calls <- fmt.Sprintf("%v", parts) }
	require.NoError(t, db.Use(&outbox.Hooks{
		Add: func(_ context.Context, table outbox.Table, msgs []outbox.Message) (map[string]string, func(error)) {
			return map[string]string{"a": "hook", "b": "hook"}, func(err error) { note("add", table, len(msgs), err == nil) }
		},
		Deliver: func(ctx context.Context, _ outbox.Table, m outbox.Message) (context.Context, func(error)) {
			return context.WithValue(ctx, key{}, "from the hook"), func(err error) { note(m.ID, outbox.DeliveryOf(ctx).Attempt, fmt.Sprintf("%.8v", err)) }
		},
		Dead: func(_ context.Context, _ outbox.Table, id string) { note("dead", id) },
	}))
	add(t, withHeaders(db, map[string]string{"a": "user"}), outbox.Message{ID: "m"})
	require.Error(t, addAfter(db, 0, outbox.Message{ID: "m"}))
	stop := start(t, db, func(ctx context.Context, _ outbox.Message) error {
		assert.Equal(t, "from the hook", ctx.Value(key{}))
		assert.Equal(t, map[string]string{"a": "user", "b": "hook"}, outbox.DeliveryOf(ctx).Headers)
		if outbox.DeliveryOf(ctx).Attempt == 2 {
			panic("!")
		}
		return errDeclined
	}, outbox.MaxAttempts(2))
	for _, want := range []string{"[add applock_outbox 1 true]", "[add applock_outbox 1 false]", "[m 1 declined]", "[m 2 panic: !]", "[dead m]"} {
		require.Equal(t, want, receive(t, calls))
	}
	stop()
	require.Empty(t, calls)
}
