// Package bench prints the tables of docs/benchmarks.md: go test ./internal/bench -bench .
package bench

import (
	"flag"
	"fmt"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

var runs = flag.Int("runs", 5, "runs of each measurement; the median is printed")

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

func BenchmarkTable(b *testing.B) {
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer} {
		b.Run(string(e), func(b *testing.B) {
			d := testdb.New(b, e)
			linked, proxy := d.Proxied(b)
			proxy.SetLatency(time.Millisecond)
			near, far := newRig(b, d), newRig(b, linked)
			require.NoError(b, near.none.db.Migrator().CreateTable(&counter{}))
			for id := range rows {
				require.NoError(b, near.none.db.Exec("INSERT INTO counters VALUES (?, 0)", id).Error)
			}

			part := func(name string, measure func()) {
				b.Run(name, func(b *testing.B) {
					measure() // for longer than -benchtime, and so once
					b.ReportMetric(0, "ns/op")
				})
			}
			part("uncontended", func() {
				fmt.Printf("\n| %s | applock | With Connector | Hand-written | No lock | applock ÷ hand-written | With Connector ÷ no lock |\n|---|--:|--:|--:|--:|--:|--:|\n", e)
				uncontended("loopback", near, 2000)
				uncontended("1 ms link", far, 40)
			})
			part("contended", func() {
				fmt.Printf("\n| %s | applock | Hand-written | Ratio |\n|---|--:|--:|---|\n", e)
				hotName(far)
				sharedWaiters(far, near)
			})
			part("growth", func() {
				fmt.Printf("\n| %s | applock | Ratio |\n|---|--:|---|\n", e)
				retainedHeap(near.plugin)
				scaling(near.plugin)
			})
		})
	}
}

func row(work, format string, figures ...any) { fmt.Printf("| "+work+" | "+format+" |\n", figures...) }

func uncontended(link string, r rig, turns int) {
	for _, n := range []int{1, 16} {
		f := medians(func() []float64 {
			us := medianTimes(names("n", n), max(turns/n, 40), r.plugin, r.connector, r.hand, r.none)
			return append(us, us[0]/us[2], us[1]/us[3])
		})
		row(map[int]string{1: "1 name, ", 16: "16 names, "}[n]+link, "%.0f µs | %.0f µs | %.0f µs | %.0f µs | %.2f | %.2f", f[0], f[1], f[2], f[3], f[4], f[5])
	}
}

// others has four workers lock names of their own.
func others(c contender) *crowd {
	return newCrowd(4, func(worker int) { c.run([]string{applock.Name("other", worker)}, applock.Exclusive, bump(1+worker)) })
}

func quietRate(c contender) float64 {
	quiet := others(c)
	defer quiet.workers.Wait()
	return rates(quiet)[0]
}

func hotName(r rig) {
	loaded := func(c contender) []float64 {
		hot := newCrowd(64, func(int) {
			c.run([]string{"hot"}, applock.Exclusive, func(tx *gorm.DB) error {
				time.Sleep(5 * time.Millisecond)
				return bump(0)(tx)
			})
		})
		rest := others(c)
		defer hot.workers.Wait()
		defer rest.workers.Wait()
		return rates(rest, hot)
	}
	f := medians(func() []float64 {
		quiet, plugin, hand := quietRate(r.plugin), loaded(r.plugin), loaded(r.hand)
		return []float64{quiet, quietRate(r.hand), plugin[0], hand[0], plugin[0] / quiet, plugin[1], hand[1], plugin[1] / hand[1]}
	})
	row("Other names, quiet", "%.0f/s | %.0f/s |", f[0], f[1])
	row("Other names, beside a hot name", "%.0f/s | %.0f/s | %.0f%% of quiet", f[2], f[3], 100*f[4])
	row("The hot name", "%.0f/s | %.0f/s | %.2f × hand-written", f[5], f[6], f[7])
}

func sharedWaiters(r, elsewhere rig) {
	loaded := func(c, holder contender) (rate float64) {
		var waiters, rest *crowd
		holder.run([]string{"hot"}, applock.Exclusive, func(*gorm.DB) error {
			waiters = newCrowd(64, func(int) { c.run([]string{"hot"}, applock.Shared, func(*gorm.DB) error { return nil }) })
			rest = others(c)
			rate = rates(rest, waiters)[0]
			return nil
		})
		waiters.workers.Wait()
		rest.workers.Wait()
		return rate
	}
	f := medians(func() []float64 {
		quiet, plugin := quietRate(r.plugin), loaded(r.plugin, elsewhere.plugin)
		return []float64{plugin, loaded(r.hand, elsewhere.hand), plugin / quiet}
	})
	row("Other names, beside 64 Shared waiters", "%.0f/s | %.0f/s | %.0f%% of quiet", f[0], f[1], 100*f[2])
}

func retainedHeap(c contender) {
	before := liveHeap()
	for batch := range 10_000 {
		c.run(names("batch"+strconv.Itoa(batch), 100), applock.Exclusive, func(*gorm.DB) error { return nil })
	}
	row("Heap retained after 1,000,000 names", "%.0f kB |", (liveHeap()-before)/1e3)
}

func scaling(c contender) {
	compare := func(work string, small int, run func(n int)) {
		f := medians(func() []float64 {
			smallMS, smallKB := cost(func() { run(small) })
			largeMS, largeKB := cost(func() { run(10 * small) })
			return []float64{largeMS, smallMS, largeKB, smallKB}
		})
		row(work, "%.0f ms, %.0f ms | %.1f × the time, %.1f × the memory", f[0], f[1], f[0]/f[1], f[2]/f[3])
	}
	compare("10,000 waiters, 1,000 waiters", 1000, func(n int) {
		var started, finished sync.WaitGroup
		started.Add(n)
		c.run([]string{"hot"}, applock.Exclusive, func(*gorm.DB) error {
			for range n {
				finished.Go(func() {
					started.Done()
					c.run([]string{"hot"}, applock.Exclusive, bump(0))
				})
			}
			started.Wait()
			return nil
		})
		finished.Wait()
	})
	compare("50 requests of 1,000 names, of 100 names", 100, func(n int) {
		for range 50 {
			c.run(names("n", n), applock.Exclusive, bump(0))
		}
	})
}
