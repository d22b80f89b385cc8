package table_test

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
	"github.com/gorm-applock/applock/outbox"
)

// cluster is a world whose DB is on one node, and whose Rival is on the other.
type cluster struct {
	*world.World
	galera *testdb.Galera
}

func (c cluster) on(node int) *gorm.DB { return []*gorm.DB{c.DB, c.Rival}[node%2] }

var persistent = applock.Retry(100)

func TestGalera(t *testing.T) {
	t.Parallel()
	galera := testdb.NewGalera(t)
	w := world.NewWithTable(t, galera.Nodes[0])
	w.CreateCounter()
	require.NoError(t, w.DB.Exec("CREATE TABLE payments (id serial PRIMARY KEY, invoice int)").Error)
	require.NoError(t, outbox.Migrate(w.DB))
	w.Rival = (&world.World{T: t, Database: galera.Nodes[1], Table: true}).Pool()
	for name, test := range map[string]func(cluster){
		"no invoice is paid twice":       cluster.paysOnce,
		"the loser gets ErrDeadlock":     cluster.loserGetsErrDeadlock,
		"one holder at a time":           cluster.hasOneHolder,
		"a lagging node takes no lease":  cluster.laggingNodeTakesNoLease,
		"a deposed leader never commits": cluster.deposedLeaderNeverCommits,
		"messages stay in order":         cluster.keepsMessagesInOrder,
		"both nodes as sources":          func(c cluster) { assert.NoError(c, applock.Check(withSources(c.World, galera.Nodes[:]...))) },
	} {
		galera.CatchUp(t)
		w.Sub(name, func(w *world.World) { test(cluster{w, galera}) })
	}
	w.Sub("a node is cut off", func(w *world.World) { cluster{w, galera}.isolatedLeaderStops() })
}

// lagging runs work while node 1 keeps falling behind.
func (c cluster) lagging(work func()) {
	done := world.Start(func() error { work(); return nil })
	for {
		resume := c.galera.PauseApply(c, 1)
		select {
		case <-done:
			resume()
			c.galera.CatchUp(c)
			return
		case <-time.After(30 * time.Millisecond):
			resume()
			c.galera.CatchUp(c)
		}
	}
}

func pay(invoice int) func(*gorm.DB) error {
	return func(tx *gorm.DB) error {
		var paid int64
		if err := tx.Table("payments").Where("invoice = ?", invoice).Count(&paid).Error; err != nil || paid > 0 {
			return err
		}
		return tx.Exec("INSERT INTO payments (invoice) VALUES (?)", invoice).Error
	}
}

func (c cluster) payments(from, to int) (n int64) {
	c.galera.CatchUp(c)
	require.NoError(c, c.DB.Table("payments").Where("invoice BETWEEN ? AND ?", from, to).Count(&n).Error)
	return n
}

func (c cluster) paysOnce() {
	invoices := world.Size(20, 100)
	c.lagging(func() {
		for invoice := 1; invoice <= invoices; invoice++ {
			world.InParallel(2, func(node int) {
				assert.NoError(c, applock.WithAppLock(c.on(node), applock.Name("invoice", invoice), pay(invoice), persistent))
			})
		}
	})
	assert.EqualValues(c, invoices, c.payments(1, invoices))
}

func (c cluster) loserGetsErrDeadlock() {
	for invoice, after := range map[int]func(*gorm.DB) error{1001: world.Nothing, 1002: world.Increment} {
		err := applock.WithAppLock(c.DB, "contested", func(tx *gorm.DB) error {
			require.NoError(c, pay(invoice)(tx))
			require.NoError(c, applock.WithAppLock(c.Rival, "contested", pay(invoice)))
			c.galera.CatchUp(c)
			return after(tx)
		})
		assert.ErrorIs(c, err, applock.ErrDeadlock)
		assert.EqualValues(c, 1, c.payments(invoice, invoice))
	}
}

func (c cluster) hasOneHolder() {
	var inside, last atomic.Int64
	c.lagging(func() {
		world.InParallel(4, func(node int) {
			for range 8 {
				assert.NoError(c, applock.WithSessionLock(c.on(node), "leader", func(ctx context.Context) error {
					defer inside.Add(-1)
					assert.EqualValues(c, 1, inside.Add(1))
					token, _ := applock.Token(ctx)
					assert.Less(c, last.Swap(token), token)
					return fenced(ctx, c.on(node), world.Nothing)
				}))
			}
		})
	})
}

// The lagging node sees none of the renewals, and so a lease that has expired.
func (c cluster) laggingNodeTakesNoLease() {
	h := c.LockSession(c.DB, "renewed", quick)
	c.galera.CatchUp(c)
	resume := c.galera.PauseApply(c, 1)
	defer resume()
	c.Await("the lease to look expired", func() bool {
		infos, err := applock.Inspect(c.Rival, "renewed")
		return err == nil && len(infos) == 0
	})
	wait := applock.Timeout(2 * beat)
	rival := world.Start(func() error {
		return applock.WithSessionLock(c.Rival, "renewed", func(context.Context) error { return c.MustNotRun(nil) }, wait)
	})
	awaitRenewals(c.World, c.DB, h, 1)
	resume()
	assert.ErrorIs(c, <-rival, applock.ErrTimeout)
	assert.NoError(c, h.Release())
}

func (c cluster) deposedLeaderNeverCommits() {
	hour := applock.Heartbeat(time.Hour)
	for _, fencesFirst := range []bool{true, false} {
		name := applock.Name("deposed", strconv.FormatBool(fencesFirst))
		h := c.LockSession(c.Rival, name, hour)
		c.galera.CatchUp(c)
		resume := c.galera.PauseApply(c, 1)
		depose := func() {
			expire(c.World, c.DB)
			c.LockSession(c.DB, name, hour)
		}
		if !fencesFirst {
			depose()
		}
		assert.Error(c, fenced(h.Context(), c.Rival, func(tx *gorm.DB) error {
			if fencesFirst {
				depose()
			}
			time.AfterFunc(world.Brief, resume) // a commit waits for it
			return pay(2000)(tx)
		}))
		resume()
		assert.Zero(c, c.payments(2000, 2000))
		assert.ErrorIs(c, fenced(h.Context(), c.Rival, c.MustNotRun), applock.ErrLockLost)
	}
}

func (c cluster) keepsMessagesInOrder() {
	const each = 20
	before := c.Total()
	var mu sync.Mutex
	var got, want []string
	ctx, cancel := context.WithCancel(c.Context())
	var relays sync.WaitGroup
	defer relays.Wait()
	defer cancel()
	for node := range 2 {
		relay := outbox.NewRelay(c.on(node), func(_ context.Context, m outbox.Message) error {
			mu.Lock()
			defer mu.Unlock()
			got = append(got, m.Topic)
			return nil
		}, outbox.PollInterval(20*time.Millisecond), outbox.OnError(func(error) {}))
		relays.Go(func() { assert.NoError(c, relay.Run(ctx)) })
	}
	c.lagging(func() {
		world.InParallel(2, func(node int) {
			for range each {
				assert.NoError(c, applock.WithAppLock(c.on(node), "order:1", func(tx *gorm.DB) error {
					var counter world.Counter
					if err := tx.Take(&counter).Error; err != nil {
						return err
					} else if err := world.Increment(tx); err != nil {
						return err
					}
					return outbox.Add(tx, outbox.Message{Key: "order:1", Topic: strconv.Itoa(counter.Total - before)})
				}, persistent))
			}
		})
		c.Await("every message", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return len(got) >= 2*each
		})
	})
	for n := range 2 * each {
		want = append(want, strconv.Itoa(n))
	}
	mu.Lock()
	defer mu.Unlock()
	assert.Equal(c, want, got)
}

func (c cluster) isolatedLeaderStops() {
	h := c.LockSession(c.Rival, "isolated", quick)
	c.galera.Isolate(c, 1)
	next := c.LockSession(c.DB, "isolated")
	assert.ErrorIs(c, context.Cause(h.Context()), applock.ErrLockLost)
	assert.Greater(c, token(c.T, next), token(c.T, h))
	assert.Error(c, applock.WithAppLock(c.Rival, "a", c.MustNotRun))
}
