package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func BenchmarkCoordination(b *testing.B) {
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer} {
		b.Run(string(e), func(b *testing.B) {
			d := testdb.New(b, e)
			counted, proxy := d.Proxied(b)
			own, other := newRig(b, d).plugin, newRig(b, d).plugin
			fmt.Printf("\n| %s | Measured |\n|---|---|\n", e)
			manyHandles(newRig(b, counted).plugin, proxy)
			coordinationTrips(newRig(b, counted).plugin, proxy)
			row("A freed slot reaches a waiter", "%s in the process, %s from another pool", slotHandOver(own, own), slotHandOver(other, own))
			if !d.Babelfish { // where Inspect cannot find the leader
				row("A killed leader is replaced", "%s", failover(d, other, own))
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkSlots prints how two busy pools, which share nothing but the server, divide a semaphore.
func BenchmarkSlots(b *testing.B) {
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer} {
		b.Run(string(e), func(b *testing.B) {
			d := testdb.New(b, e)
			fmt.Printf("\n| `Slots(2)`, %s | One pool, grants a second | Two pools, grants a second | The smaller share |\n|---|--:|--:|--:|\n", e)
			sharedSlots("server's locks", newRig(b, d).plugin, newRig(b, d).plugin)
			sharedSlots("`LockTable`", withTable(b, d, ""), withTable(b, d, ""))
			b.ReportMetric(0, "ns/op")
		})
	}
}

func sharedSlots(keeper string, first, second contender) {
	const workers, hold = 4, 50 * time.Millisecond
	two := applock.Slots(2)
	measure := func(kind string, take func(*gorm.DB) error) {
		busy := func(pools ...contender) []float64 {
			var crowds []*crowd
			for _, c := range pools {
				crowds = append(crowds, newCrowd(workers, func(int) { assert.NoError(c, take(c.db)) }))
				defer crowds[len(crowds)-1].workers.Wait()
				time.Sleep(hold / 2) // so the first has every slot when the second comes
			}
			return rates(crowds...)
		}
		f := medians(func() []float64 {
			alone, both := busy(first)[0], busy(first, second)
			return []float64{alone, both[0] + both[1], min(both[0], both[1]) / (both[0] + both[1])}
		})
		row(kind+", "+keeper, "%.0f | %.0f | %.0f%%", f[0], f[1], 100*f[2])
	}
	measure("Transaction", func(db *gorm.DB) error {
		return applock.WithAppLock(db, "export", func(*gorm.DB) error { time.Sleep(hold); return nil }, two)
	})
	measure("Session", func(db *gorm.DB) error {
		return applock.WithSessionLock(db, "export", func(context.Context) error { time.Sleep(hold); return nil }, two)
	})
}

func (c contender) lockSession(name string, opts ...applock.Option) *applock.Handle {
	h, err := applock.LockSession(c.db, name, opts...)
	require.NoError(c, err)
	return h
}

func (c contender) release(handles ...*applock.Handle) {
	for _, h := range handles {
		require.NoError(c, h.Release())
	}
}

func manyHandles(c contender, proxy *testdb.Proxy) {
	const heartbeat, intervals = 500 * time.Millisecond, 4
	goroutines, heap := runtime.NumGoroutine(), liveHeap()
	var handles []*applock.Handle
	for _, name := range names("shard", 1000) {
		handles = append(handles, c.lockSession(name, applock.Heartbeat(heartbeat)))
	}
	defer c.release(handles...)
	pool, err := c.db.DB()
	require.NoError(c, err)
	before := proxy.RoundTrips()
	time.Sleep(intervals * heartbeat)
	row("1,000 session locks held", "%d connection, %.1f heartbeats an interval, %+d goroutines, %.1f kB a lock",
		pool.Stats().InUse, float64(proxy.RoundTrips()-before)/intervals, runtime.NumGoroutine()-goroutines, (liveHeap()-heap)/1e6)
}

func coordinationTrips(c contender, proxy *testdb.Proxy) {
	measure := func(work string, run func() error) {
		figures := medians(func() []float64 {
			before := proxy.RoundTrips()
			ms, _ := cost(func() { require.NoError(c, run()) })
			return []float64{float64(proxy.RoundTrips() - before), ms}
		})
		row(work, "round trips: %.0f; %.1f ms", figures[0], figures[1])
	}
	nothing := func(*gorm.DB) error { return nil }
	measure("`WithAppLock`, with BEGIN and COMMIT", func() error { return applock.WithAppLock(c.db, "a", nothing) })
	measure("`TryWithAppLock`", func() error { _, err := applock.TryWithAppLock(c.db, "a", nothing); return err })
	measure("`WithAppLock` with `Slots(8)`", func() error { return applock.WithAppLock(c.db, "a", nothing, applock.Slots(8)) })
	candidates := names("job", 1000)
	measure("`WithFreeLocks`, 10 of 1,000", func() error {
		_, err := applock.WithFreeLocks(c.db, candidates, 10, func(*gorm.DB, []string) error { return nil })
		return err
	})
	handles := []*applock.Handle{c.lockSession("first")}
	measure("`LockSession` beside another", func() error {
		handles = append(handles, c.lockSession(applock.Name("next", len(handles))))
		return nil
	})
	c.release(handles...)
}

// delays repeats a hand-over, each time after the waiter has waited for a random while.
func delays(handOver func(settle func()) time.Duration) string {
	samples, longest := make([]float64, 4**runs), 0.0
	for i := range samples {
		samples[i] = float64(handOver(func() { time.Sleep(50*time.Millisecond + rand.N(200*time.Millisecond)) })) / 1e6
		longest = max(longest, samples[i])
	}
	return fmt.Sprintf("%.1f ms (at most %.0f)", median(samples), longest)
}

func slotHandOver(holder, waiter contender) string {
	two := applock.Slots(2)
	defer holder.release(holder.lockSession("export", two))
	return delays(func(settle func()) time.Duration {
		h, granted := holder.lockSession("export", two), make(chan time.Time, 1)
		go func() {
			var at time.Time
			assert.NoError(waiter, applock.WithAppLock(waiter.db, "export", func(*gorm.DB) error { at = time.Now(); return nil }, two))
			granted <- at
		}()
		settle()
		freed := time.Now()
		holder.release(h)
		return (<-granted).Sub(freed)
	})
}

func failover(d *testdb.Database, leader, candidate contender) string {
	return delays(func(settle func()) time.Duration {
		h := leader.lockSession("leader")
		infos, err := applock.Inspect(candidate.db, "leader")
		require.NoError(leader, err)
		elected := make(chan time.Time, 1)
		go func() {
			var at time.Time
			assert.NoError(candidate, applock.Lead(candidate.db, "leader", func(context.Context) error { at = time.Now(); return nil }))
			elected <- at
		}()
		settle()
		killed := time.Now()
		d.Kill(leader, infos[0].SessionID)
		delay := (<-elected).Sub(killed)
		require.ErrorIs(leader, h.Release(), applock.ErrLockLost)
		return delay
	})
}
