package peers

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	pools, workersPerPool = 4, 4
	longLease             = 8 * time.Second // redsync's default
	warmUp                = 200 * time.Millisecond
)

// result is what the runs of a workload gave for one contender.
type result struct {
	rates []float64 // transactions a second, of each run
	calls []time.Duration
}

func (r rig) speed(b *testing.B) {
	workers := make([][]worker, len(r.contenders))
	for i, c := range r.contenders {
		for range pools {
			newWorker := c.open(c.process(b, *r.linked, longLease))
			for range workersPerPool {
				workers[i] = append(workers[i], newWorker())
			}
		}
	}
	oneName := r.workload(b, "One name", workers, 1)
	nameEach := r.workload(b, "A name each", workers, pools*workersPerPool)
	if *chartFile != "" {
		require.NoError(b, os.WriteFile(*chartFile, chart(r.contenders, oneName, nameEach), 0o644))
	}
	b.ReportMetric(0, "ns/op")
}

// workload prints a table. The contenders take turns, so that other load on the machine slows all alike.
func (r rig) workload(b *testing.B, title string, workers [][]worker, names int) []result {
	results := make([]result, len(r.contenders))
	for range *runs {
		for i, c := range r.contenders {
			r.run(b, c, workers[i], len(workers[i]), warmUp) // opens connections and prepares statements
			rate, calls := r.run(b, c, workers[i], names, *window)
			results[i].rates = append(results[i].rates, rate)
			results[i].calls = append(results[i].calls, calls...)
		}
	}
	fmt.Printf("\n| %s | Transactions a second | Median call | Longest call |\n|---|--:|--:|--:|\n", title)
	for i, got := range results {
		fmt.Printf("| %s | %.0f | %.1f ms | %.0f ms |\n", r.contenders[i].name,
			median(got.rates), milliseconds(median(got.calls)), milliseconds(slices.Max(got.calls)))
	}
	return results
}

// run has the workers increment so many counters, and fails if an update is lost. A call that
// ends after the run is timed, but does not count for the rate.
func (r rig) run(b *testing.B, c contender, workers []worker, names int, length time.Duration) (rate float64, calls []time.Duration) {
	r.reset(b, names)
	var (
		running sync.WaitGroup
		mu      sync.Mutex
		inTime  int
		failed  error
	)
	end := time.Now().Add(length)
	for i, work := range workers {
		id := 1 + i%names
		running.Go(func() {
			for more := true; more; {
				start := time.Now()
				err := work(id, increment(id))
				done := time.Now()
				more = err == nil && done.Before(end)

				mu.Lock()
				calls = append(calls, done.Sub(start))
				failed = errors.Join(failed, err)
				if more {
					inTime++
				}
				mu.Unlock()
			}
		})
	}
	running.Wait()
	require.NoError(b, failed, c.name)
	require.Zero(b, r.lost(b, len(calls)), "%s lost updates", c.name)
	return float64(inTime) / length.Seconds(), calls
}

func median[T cmp.Ordered](samples []T) T {
	return slices.Sorted(slices.Values(samples))[len(samples)/2]
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
