package soak_test

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
)

// cluster is a database, its workers, and the record of what they were asked.
type cluster struct {
	t *testing.T
	servers
	admin   *gorm.DB
	nodes   []*node
	started time.Time
	lastID  atomic.Int64

	mu      sync.Mutex
	history *history
}

// node is a place for a worker. Each has its own proxy, so the others outlive its network.
type node struct {
	settings workerSettings
	proxy    *testdb.Proxy
	process  atomic.Pointer[process]
}

// newCluster starts the workers, whose settings it completes.
func newCluster(t *testing.T, s servers, workers ...workerSettings) *cluster {
	t.Helper()
	c := &cluster{t: t, servers: s, started: time.Now(), history: newHistory()}
	c.admin = c.open(c.db)
	if s.lockTable {
		require.NoError(t, applock.MigrateLocks(c.admin))
	}
	require.NoError(t, c.admin.AutoMigrate(&account{}, &entry{}, &mark{}))
	require.NoError(t, once.Migrate(c.admin))
	require.NoError(t, outbox.Migrate(c.admin))
	require.NoError(t, c.admin.Create(new(openingAccounts())).Error)
	c.catchUp(t)

	for number, settings := range workers {
		proxied, proxy := c.home(number).Proxied(t)
		settings.Engine, settings.DSN, settings.Number = string(c.db.Engine), proxied.DSN, number
		settings.Replicated, settings.LockTable = s.pair != nil || s.galera != nil, s.lockTable
		if c.db.Engine == testdb.MySQL && number > 0 {
			// One worker prepares each statement, as the driver does by default. That is slow.
			config, err := mysql.ParseDSN(settings.DSN)
			require.NoError(t, err)
			config.InterpolateParams = true
			settings.DSN = config.FormatDSN()
		}
		n := &node{settings: settings, proxy: proxy}
		c.nodes = append(c.nodes, n)
		c.respawn(n)
	}
	return c
}

// open returns a pool for the test itself.
func (c *cluster) open(db *testdb.Database) *gorm.DB {
	admin := db.Open(c.t)
	var opts []applock.Option
	if c.lockTable {
		opts = append(opts, applock.LockTable(""))
	}
	require.NoError(c.t, admin.Use(applock.New(opts...)))
	pool, err := admin.DB()
	require.NoError(c.t, err)
	pool.SetMaxIdleConns(0) // so that any lasting session is a worker's
	return admin
}

func openingAccounts() (accounts []account) {
	for id := range int64(accountCount) {
		accounts = append(accounts, account{ID: id + 1, Balance: openingBalance})
	}
	return accounts
}

func (c *cluster) respawn(n *node) {
	p := spawn(c.t, n.settings, func(said notice) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.history.note(said)
	})
	// A fault during start-up would end the worker, so none may come before it answers.
	require.Equal(c.t, acknowledged, p.call(ping, request{}, func(event) {}).wait().Outcome)
	n.process.Store(p)
}

// start sends a request to a worker. Its outcome is recorded when the call is waited for.
func (c *cluster) start(node int, r request) *call {
	called := time.Since(c.started)
	return c.nodes[node].process.Load().call(begin, r, func(e event) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.history.add(r, attempt{event: e, called: called, returned: time.Since(c.started)})
	})
}

// finish lets the outbox drain, looks for leaks, and completes the history from the tables.
func (c *cluster) finish() *history {
	started := time.Now()
	c.catchUp(c.t)
	c.awaitDrain()
	c.t.Logf("the outbox drained in %s", time.Since(started).Round(time.Millisecond))
	c.requireNoLeaks()
	for _, n := range c.nodes {
		n.process.Load().kill() // also waits for the last deliveries to be read
	}
	c.catchUp(c.t)
	require.NoError(c.t, c.admin.Find(&c.history.ledger).Error)
	require.NoError(c.t, c.admin.Find(&c.history.accounts).Error)
	require.NoError(c.t, c.admin.Order("id").Find(&c.history.marks).Error)
	return c.history
}

// awaitDrain is patient for as long as the backlog shrinks.
func (c *cluster) awaitDrain() {
	for left := int64(math.MaxInt64); left > 0; {
		require.NoError(c.t, eventually(func() error {
			stats, err := outbox.Backlog(c.admin)
			if err != nil {
				return err
			}
			if stats.Pending >= left || stats.Dead > 0 {
				return fmt.Errorf("the outbox is stuck at %+v", stats)
			}
			left = stats.Pending
			return nil
		}))
	}
}
