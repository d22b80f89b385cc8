package outbox_test

import (
	"context"
	"database/sql"
	"fmt"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
	"github.com/gorm-applock/applock/outbox"
)

func TestMain(m *testing.M) {
	if role := os.Getenv("OUTBOX_TEST_ROLE"); role != "" {
		fmt.Fprintln(os.Stderr, role, "ended:", runChild(role))
		os.Exit(1)
	}
	os.Exit(testdb.Main(m))
}

// patience is how long a test waits for something that should happen.
const patience = 30 * time.Second

type handler = func(context.Context, outbox.Message) error

func open(tb testing.TB, d *testdb.Database) *gorm.DB {
	tb.Helper()
	db := d.Open(tb)
	locktest.Use(tb, d, db, applock.Timeout(patience))
	require.NoError(tb, outbox.Migrate(db))
	return db
}

func add(tb testing.TB, db *gorm.DB, msgs ...outbox.Message) {
	tb.Helper()
	require.NoError(tb, db.Transaction(func(tx *gorm.DB) error { return outbox.Add(tx, msgs...) }))
}

// numbered returns depth messages for each of so many keys, with their positions as topics.
func numbered(prefix string, keys, depth int) []outbox.Message {
	var msgs []outbox.Message
	for n := range depth {
		for k := range keys {
			msgs = append(msgs, outbox.Message{Key: prefix + strconv.Itoa(k), Topic: strconv.Itoa(n)})
		}
	}
	return msgs
}

// start runs a quick relay until stop is called or the test ends.
func start(tb testing.TB, db *gorm.DB, deliver handler, opts ...outbox.Option) (stop func()) {
	quick := []outbox.Option{
		outbox.PollInterval(10 * time.Millisecond),
		outbox.Backoff(time.Millisecond, time.Millisecond),
		outbox.OnError(func(err error) { tb.Logf("%.200v", err) }),
	}
	return run(tb, outbox.NewRelay(db, deliver, append(quick, opts...)...))
}

func run(tb testing.TB, relay *outbox.Relay) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- relay.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(tb, <-done)
	})
	tb.Cleanup(stop)
	return stop
}

// inbox is a handler that passes on what it is given.
type inbox chan outbox.Message

func newInbox() inbox { return make(inbox, 10_000) }

func (in inbox) deliver(_ context.Context, m outbox.Message) error {
	in <- m
	return nil
}

func (in inbox) ids(tb testing.TB, n int) []string {
	tb.Helper()
	ids := make([]string, n)
	for i := range ids {
		ids[i] = receive(tb, in).ID
	}
	return ids
}

func receive[T any](tb testing.TB, c <-chan T) (value T) {
	tb.Helper()
	select {
	case value = <-c:
	case <-time.After(patience):
		tb.Fatal("nothing arrived")
	}
	return value
}

func awaitBacklog(tb testing.TB, db *gorm.DB, pending, dead int64) {
	tb.Helper()
	require.EventuallyWithT(tb, func(c *assert.CollectT) {
		stats, err := outbox.Backlog(db)
		require.NoError(c, err)
		assert.Equal(c, [2]int64{pending, dead}, [2]int64{stats.Pending, stats.Dead})
	}, patience, 10*time.Millisecond)
}

// hookedPool calls before ahead of each statement, and fails the statement with its error.
type hookedPool struct {
	*sql.DB
	before func(query string) error
}

func (p hookedPool) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	if err := p.before(query); err != nil {
		return nil, err
	}
	return p.DB.ExecContext(ctx, query, args...)
}

func (p hookedPool) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	if err := p.before(query); err != nil {
		return nil, err
	}
	return p.DB.QueryContext(ctx, query, args...)
}

// hooked returns a new pool that lets a test act between two statements of a relay.
func hooked(tb testing.TB, d *testdb.Database, before func(query string) error) *gorm.DB {
	db := d.Open(tb)
	pool, err := db.DB()
	require.NoError(tb, err)
	db.Statement.ConnPool = hookedPool{pool, before}
	return db
}

// gate is a handler that passes on what it is given, and then waits until it is opened.
type gate struct {
	inbox
	opened chan struct{}
}

func newGate() gate { return gate{newInbox(), make(chan struct{})} }

func (g gate) deliver(ctx context.Context, m outbox.Message) error {
	g.inbox <- m
	select {
	case <-g.opened:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
