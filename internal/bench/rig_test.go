package bench

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

const (
	poolSize = 8
	rows     = 5
)

type counter struct {
	ID    int `gorm:"primaryKey;autoIncrement:false"`
	Total int
}

// bump is the transaction's work: one update, of a row of the worker's own.
func bump(row int) func(*gorm.DB) error {
	return func(tx *gorm.DB) error {
		return tx.Exec("UPDATE counters SET total = total + 1 WHERE id = ?", row).Error
	}
}

// contender is a way to lock, with a pool of its own. Only the first two of a rig have the plugin.
type contender struct {
	*testing.B
	db  *gorm.DB
	way way
}

type rig struct{ plugin, connector, hand, none contender }

func newRig(b *testing.B, d *testdb.Database) rig {
	open := func(d *testdb.Database, w way) contender {
		db := d.Open(b)
		pool, err := db.DB()
		require.NoError(b, err)
		pool.SetMaxOpenConns(poolSize)
		pool.SetMaxIdleConns(poolSize)
		return contender{b, db, w}
	}
	wrapped := *d
	wrapped.Wrap = applock.Connector
	r := rig{open(d, plugin), open(&wrapped, plugin), open(d, handWritten[d.Engine]), open(d, noLock)}
	for _, c := range []contender{r.plugin, r.connector} {
		require.NoError(b, c.db.Use(applock.New(applock.Timeout(timeoutSeconds*time.Second))))
	}
	return r
}

func (c contender) run(names []string, mode applock.Mode, fn func(*gorm.DB) error) {
	assert.NoError(c, c.way(c.db, names, mode, fn))
}

// medianTimes returns each contender's median time for one transaction, in microseconds.
// They take turns, so that the machine's moods fall on all alike.
func medianTimes(names []string, turns int, contenders ...contender) []float64 {
	samples := make([][]float64, len(contenders))
	for range turns {
		for i, c := range contenders {
			start := time.Now()
			c.run(names, applock.Exclusive, bump(0))
			samples[i] = append(samples[i], float64(time.Since(start))/1e3)
		}
	}
	medians := make([]float64, len(samples))
	for i := range samples {
		medians[i] = median(samples[i])
	}
	return medians
}

// crowd has workers repeat work until stop, and counts what they finish.
type crowd struct {
	done    atomic.Int64
	stopped atomic.Bool
	workers sync.WaitGroup
}

func newCrowd(workers int, work func(worker int)) *crowd {
	c := &crowd{}
	for worker := range workers {
		c.workers.Go(func() {
			for !c.stopped.Load() {
				work(worker)
				c.done.Add(1)
			}
		})
	}
	return c
}

// rates returns what each crowd finishes per second once it has settled, and tells all to stop.
func rates(crowds ...*crowd) []float64 {
	const settle, window = 300 * time.Millisecond, 2 * time.Second
	time.Sleep(settle)
	start := time.Now()
	for _, c := range crowds {
		c.done.Store(0)
	}
	time.Sleep(window)
	perSecond := make([]float64, len(crowds))
	for i, c := range crowds {
		perSecond[i] = float64(c.done.Load()) / time.Since(start).Seconds()
		c.stopped.Store(true)
	}
	return perSecond
}

// cost is the milliseconds that run takes and the kilobytes that it allocates.
func cost(run func()) (ms, kb float64) {
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	start := time.Now()
	run()
	elapsed := time.Since(start)
	runtime.ReadMemStats(&after)
	return float64(elapsed) / 1e6, float64(after.TotalAlloc-before.TotalAlloc) / 1e3
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the first only moves what sync.Pool holds
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// medians repeats measure, and returns the median of each figure.
func medians(measure func() []float64) []float64 {
	var figures [][]float64
	for range *runs {
		run := measure()
		if figures == nil {
			figures = make([][]float64, len(run))
		}
		for i, figure := range run {
			figures[i] = append(figures[i], figure)
		}
	}
	result := make([]float64, len(figures))
	for i := range figures {
		result[i] = median(figures[i])
	}
	return result
}

func median(samples []float64) float64 { return slices.Sorted(slices.Values(samples))[len(samples)/2] }

func names(prefix string, n int) []string {
	all := make([]string, n)
	for i := range all {
		all[i] = applock.Name(prefix, i)
	}
	return all
}
