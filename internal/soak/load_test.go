package soak_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
)

const (
	clients   = 8
	onceTries = 5
	// progressEvery is the number of faults between two lines of the log.
	progressEvery = 50
	// backoff keeps clients from spinning while a worker or the server is down.
	backoff = 20 * time.Millisecond
)

// soak runs until so many requests were acknowledged and so many faults happened, spread
// evenly among them. It returns how long each fault took, by kind.
func (c *cluster) soak(operations, faults int, seed uint64) map[string][]time.Duration {
	random := rand.New(rand.NewPCG(seed, 0))
	c.tryEveryPath(random)
	if !c.lockTable {
		c.requireSharedConnections()
	}

	ctx, stop := context.WithCancel(c.t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	defer func() {
		if c.t.Failed() { // a fault that was left half done can keep requests waiting for good
			for _, n := range c.nodes {
				n.process.Load().kill()
			}
		}
	}()

	var done atomic.Int64
	progress := make(chan struct{}, 1)
	for client := range uint64(clients) {
		running.Go(func() {
			for random := rand.New(rand.NewPCG(seed, client+1)); ctx.Err() == nil; {
				if c.submit(random) {
					done.Add(1)
					select {
					case progress <- struct{}{}:
					default:
					}
				}
			}
		})
	}
	await := func(target int) {
		for done.Load() < int64(target) {
			select {
			case <-progress:
			case <-time.After(patience):
				require.FailNow(c.t, "stuck", "no request was acknowledged for %s, after %d", patience, done.Load())
			}
		}
	}

	kinds := c.faultKinds()
	if *faultFlag != "" {
		kinds = slices.DeleteFunc(slices.Clone(kinds), func(f fault) bool { return f.name != *faultFlag })
		require.NotEmpty(c.t, kinds, "these servers have no fault %q", *faultFlag)
	}
	happened := map[string][]time.Duration{}
	for i, f := range schedule(kinds, faults, random) {
		await((i + 1) * operations / (faults + 1))
		started := time.Now()
		c.inject(f, random)
		happened[f.name] = append(happened[f.name], time.Since(started))
		if (i+1)%progressEvery == 0 {
			c.t.Logf("%d faults and %d operations after %s", i+1, done.Load(), time.Since(c.started).Round(time.Second))
		}
	}
	await(operations)
	return happened
}

// tryEveryPath shows that each path works on each worker. One that always failed would keep the
// books in perfect order.
func (c *cluster) tryEveryPath(random *rand.Rand) {
	for node := range c.nodes {
		for _, p := range allPaths {
			require.NoError(c.t, eventually(func() error {
				if e := c.start(node, c.newRequest(random, p)).wait(); e.Outcome != acknowledged {
					return fmt.Errorf("%s on worker %d: %s", p, node, e.Error)
				}
				return nil
			}))
		}
	}
}

// requireSharedConnections shows that a request's session lock joins a connection that has others.
func (c *cluster) requireSharedConnections() {
	for node := range c.nodes {
		require.NoError(c.t, eventually(func() error {
			name := shardName(0)
			holder := c.start(node, request{ID: c.lastID.Add(1), Path: viaHandle, Pause: beforeFence, Hold: hold{Name: name}})
			if !holder.awaitPause() {
				return errors.New(holder.paused.Error)
			}
			locks, err := applock.Inspect(c.admin, name, ownName(node), leaderName)
			holder.signal(resume)
			holder.wait()
			sessions := map[string]int64{}
			for _, l := range locks {
				if l.Granted {
					sessions[l.Resource] = l.SessionID
				}
			}
			if id := sessions[name]; id == 0 || id != sessions[ownName(node)] && id != sessions[leaderName] {
				return errors.Join(err, fmt.Errorf("worker %d shares no connection: %+v", node, locks))
			}
			return nil
		}))
	}
}

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

func (c *cluster) newRequest(random *rand.Rand, p path) request {
	r := request{ID: c.lastID.Add(1), Path: p}
	switch {
	case p.isTransfer():
		ids := random.Perm(accountCount)
		r.Transfer = transfer{From: int64(ids[0] + 1), To: int64(ids[1] + 1), Spare: int64(ids[2] + 1),
			Amount: 1 + random.Int64N(100), Message: random.IntN(4) == 0, Probe: random.IntN(10) == 0}
	case slices.Contains(slotPaths, p):
		r.Hold = hold{Name: semaphoreName, IgnoreLoss: random.IntN(2) == 0}
	default:
		r.Hold = hold{Name: shardName(random.IntN(shardCount)), IgnoreLoss: random.IntN(2) == 0, Shared: p != viaLead && p != viaHTTPSession && random.IntN(4) == 0}
	}
	return r
}

// mix has each kind of transfer three times as often as each kind of hold.
var mix = slices.Concat(transferPaths, transferPaths, allPaths)

// submit acts as a client, and says whether its request was acknowledged. Only once makes
// it safe to send one again, or to two workers at the same time.
func (c *cluster) submit(random *rand.Rand) bool {
	r := c.newRequest(random, pick(random, mix))
	r.Transfer.Abort = r.Path.isTransfer() && random.IntN(20) == 0
	node, duplicate := random.IntN(len(c.nodes)), random.IntN(4) == 0
	tries := 1
	if r.Path == viaOnce {
		tries = onceTries
		if duplicate {
			defer c.start((node+1)%len(c.nodes), r).wait()
		}
	}
	for try := range tries {
		if outcome := c.start((node+try)%len(c.nodes), r).wait().Outcome; outcome == acknowledged || outcome == busy || r.Transfer.Abort {
			return outcome == acknowledged
		}
		time.Sleep(backoff)
	}
	return false
}
