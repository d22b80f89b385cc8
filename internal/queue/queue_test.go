package queue

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/lock"
)

const (
	roundTrip = time.Millisecond
	// settle is enough for a line to probe for all its entries.
	settle = 20 * probeInterval
)

// caller is one request. A rival belongs to another pool, and so skips the queue.
type caller struct {
	locks          []lock.Lock
	wait           time.Duration
	rival, lasting bool

	granted atomic.Bool
	leave   context.CancelFunc // gives up the wait, or releases the locks
}

func (c *caller) String() string {
	return fmt.Sprintf("%v wait=%v rival=%t lasting=%t granted=%t\n", c.locks, c.wait, c.rival, c.lasting, c.granted.Load())
}

func on(name string, mode lock.Mode) lock.Lock {
	return lock.Lock{Key: lock.Key{Name: name}, Mode: mode}
}

func wants(locks ...lock.Lock) *caller { return &caller{locks: locks, wait: lock.Forever} }

func rival(locks ...lock.Lock) *caller { return &caller{locks: locks, wait: lock.Forever, rival: true} }

// world is a queue and a model server on a fake clock.
type world struct {
	*testing.T
	queue   *Queue
	server  *server
	callers []*caller
	running sync.WaitGroup
}

// simulate runs test, and checks what must hold after any test.
func simulate(t *testing.T, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{T: t, queue: New(func(m lock.Mode) lock.Mode { return m }, false), server: &server{claims: map[lock.Key][]*claim{}}}
		defer func() {
			w.queue.mu.Lock()
			var lines []*line
			for _, l := range w.queue.lines {
				lines = append(lines, l)
			}
			w.queue.mu.Unlock()
			for _, c := range w.callers {
				c.leave()
			}
			w.running.Wait()
			assert.LessOrEqual(t, w.server.mostWaiting, 2, "waiters for one name at the server")
			assert.Empty(t, w.queue.lines, "lines left")
			for _, l := range lines {
				assert.False(t, l.timer != nil && l.timer.Stop(), "a timer was left running")
			}
		}()
		test(w)
	})
}

// forSeeds runs a simulation for each of n seeds, up to the first that fails.
func forSeeds(t *testing.T, n uint64, test func(*world, *rand.Rand)) {
	for seed := range n {
		if !t.Run(fmt.Sprint(seed), func(t *testing.T) {
			simulate(t, func(w *world) { test(w, rand.New(rand.NewPCG(seed, 0))) })
		}) {
			return
		}
	}
}

func pause(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// start has c hold its locks for hold, or until it leaves. It returns after c's first answer.
func (w *world) start(c *caller, hold time.Duration) *caller {
	ctx, cancel := context.WithCancel(context.Background())
	c.leave = cancel
	w.callers = append(w.callers, c)
	w.running.Go(func() {
		ticket, ok := w.acquire(ctx, c)
		defer ticket.Leave()
		if !ok {
			return
		}
		defer w.server.release(c)
		ticket.Granted(c.lasting)
		c.granted.Store(true)
		if hold != lock.Forever {
			time.AfterFunc(hold, cancel)
		}
		<-ctx.Done()
	})
	pause(roundTrip + time.Microsecond)
	return c
}

func (w *world) hold(c *caller) *caller { return w.start(c, lock.Forever) }

// acquire uses the queue as the plugin does.
func (w *world) acquire(ctx context.Context, c *caller) (ticket *Ticket, ok bool) {
	started := time.Now()
	left := func() time.Duration {
		if c.wait <= 0 {
			return c.wait
		}
		return max(c.wait-time.Since(started), 0)
	}
	var blocked *Blocked
	if !c.rival {
		ticket, blocked = w.queue.Enter(ctx, c.locks, left())
	}
	for blocked == nil {
		time.Sleep(roundTrip)
		at, ok := w.server.acquire(ctx, c, left())
		if ok || !c.locks[at].NoWait || left() == 0 || ctx.Err() != nil {
			return ticket, ok
		}
		ticket, blocked = ticket.Requeue(ctx, c.locks, left(), at)
	}
	return nil, false
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func randomMode(r *rand.Rand) lock.Mode {
	return pick(r, lock.Exclusive, lock.Shared, lock.Shared, lock.Mode(r.IntN(int(lock.Requestable))))
}

func randomCaller(r *rand.Rand, names ...string) *caller {
	c := &caller{wait: lock.Forever, rival: r.IntN(5) == 0}
	for range 1 + r.IntN(3) {
		c.locks = append(c.locks, on(pick(r, names...), randomMode(r)))
	}
	c.locks = lock.Normalize(c.locks)
	c.lasting = len(c.locks) == 1 && r.IntN(4) == 0
	return c
}

func conflict(locks []lock.Lock, l lock.Lock) bool {
	return slices.ContainsFunc(locks, func(other lock.Lock) bool { return other.Key == l.Key && !other.Mode.Compatible(l.Mode) })
}

// Holders stay for good here, as one that waits for a nested call does. The server alone
// would grant a caller that conflicts with no name that another caller can have reached.
func TestGrantsWhatTheServerAloneWould(t *testing.T) {
	forSeeds(t, 200, func(w *world, r *rand.Rand) {
		names := []string{"a", "b", "c", "d", "e"}[:2+r.IntN(4)]
		var held, reached, firstNames []lock.Lock
		for range 25 {
			c := randomCaller(r, names...)
			locks := slices.Clone(c.locks)
			grantable := !slices.ContainsFunc(locks, func(l lock.Lock) bool { return conflict(reached, l) })
			if grantable {
				c.wait = pick(r, 0, time.Minute, lock.Forever)
			}
			w.hold(c)
			pause(settle)
			switch granted := c.granted.Load(); {
			case grantable && !granted:
				w.Fatalf("the last caller was held up:\n%v", w.callers)
			case granted && r.IntN(2) == 0:
				c.leave()
				pause(settle)
				continue
			case granted:
				held = append(held, locks...)
			case !c.rival && conflict(firstNames, locks[0]):
				locks = locks[:1]
			default:
				if stop := slices.IndexFunc(locks, func(l lock.Lock) bool { return conflict(held, l) }); stop >= 0 {
					locks = locks[:stop+1]
				}
			}
			reached = append(reached, locks...)
			if !c.rival {
				firstNames = append(firstNames, locks[0])
			}
		}
	})
}

func TestEveryCallerEndsAndLeavesNothing(t *testing.T) {
	forSeeds(t, 100, func(w *world, r *rand.Rand) {
		var patient []*caller
		for range 40 {
			c := randomCaller(r, "a", "b", "c", "d")
			c.wait = pick(r, 0, probeInterval/2, 3*probeInterval, lock.Forever, lock.Forever)
			w.start(c, pick(r, 0, roundTrip, probeInterval, 3*probeInterval))
			if r.IntN(6) == 0 {
				time.AfterFunc(time.Duration(r.Int64N(int64(settle))), c.leave)
			} else if c.wait == lock.Forever {
				patient = append(patient, c)
			}
			pause(pick(r, 0, 0, probeInterval/3))
		}
		pause(time.Minute)
		for _, c := range patient {
			require.True(w, c.granted.Load(), "%v", c)
		}
		assert.Empty(w, w.queue.lines)
	})
}

func TestOneNameIsFirstComeFirstServed(t *testing.T) {
	forSeeds(t, 300, func(w *world, r *rand.Rand) {
		for range 20 {
			c := randomCaller(r, "a")
			c.rival = len(w.callers) == 0
			w.start(c, pick(r, roundTrip, probeInterval, 3*probeInterval))
		}
		for range 1000 {
			pause(probeInterval / 5)
			served := 0
			for i, c := range w.callers {
				if !c.granted.Load() {
					continue
				}
				served++
				for _, earlier := range w.callers[:i] {
					if !earlier.granted.Load() && !earlier.locks[0].Mode.Compatible(c.locks[0].Mode) {
						w.Fatalf("caller %d passed an earlier one:\n%v", i, w.callers)
					}
				}
			}
			if served == len(w.callers) {
				return
			}
		}
		w.Fatalf("not all were served:\n%v", w.callers)
	})
}

func TestSharedCallersDoNotStarveAnExclusiveOne(t *testing.T) {
	forSeeds(t, 100, func(w *world, r *rand.Rand) {
		for i := range r.IntN(4) {
			name := fmt.Sprint("busy", i)
			w.hold(rival(on(name, lock.Exclusive)))
			w.hold(wants(on(name, lock.Exclusive), on("z", randomMode(r))))
		}
		exclusive := pick(r, wants(on("z", lock.Exclusive)), wants(on("free", lock.Exclusive), on("z", lock.Exclusive)))
		rivals := r.IntN(2) == 0
		lasting := !rivals && r.IntN(2) == 0
		for i := range 60 {
			if i == 10 {
				w.start(exclusive, 0)
			}
			shared := wants(on("z", lock.Shared))
			shared.rival, shared.lasting = rivals, lasting
			w.start(shared, 3*probeInterval)
			pause(probeInterval / 2)
		}
		assert.True(w, exclusive.granted.Load())
	})
}

func TestRequestForTwoHotNamesIsNotStarved(t *testing.T) {
	forSeeds(t, 20, func(w *world, r *rand.Rand) {
		both := wants(on("a", lock.Exclusive), on("z", lock.Exclusive))
		// Callers arrive a little faster than they are served, so neither name is ever free.
		for i := range 80 {
			if i == 20 {
				w.start(both, 0)
			}
			w.start(rival(on("a", lock.Exclusive)), 3*probeInterval)
			next := wants(on(fmt.Sprint("own", i), lock.Exclusive), on("z", lock.Exclusive))
			next.rival = r.IntN(2) == 0
			w.start(next, 3*probeInterval)
			pause(probeInterval * 5 / 2)
		}
		assert.True(w, both.granted.Load())
	})
}

func TestFreePlaceGoesToARefusedRequestThatIsProbingAgain(t *testing.T) {
	simulate(t, func(w *world) {
		holdsZ := w.hold(rival(on("z", lock.Exclusive)))
		w.hold(wants(on("z", lock.Shared)))
		leaving := w.hold(wants(on("z", lock.Shared)))
		refused := w.hold(wants(on("a", lock.Exclusive), on("z", lock.IntentShared)))
		holdsA := w.hold(rival(on("a", lock.Exclusive)))
		pause(settle)
		leaving.leave()
		w.hold(wants(on("z", lock.Shared)))
		holdsA.leave()
		pause(3 * roundTrip)
		holdsZ.leave()
		pause(0)
		assert.True(w, refused.granted.Load(), "it should have been waiting at the server")
	})
}

func TestRequestKeepsItsTurnWhileQueuedForALaterName(t *testing.T) {
	simulate(t, func(w *world) {
		w.hold(rival(on("b", lock.Exclusive)))
		w.hold(wants(on("b", lock.Exclusive)))
		w.hold(wants(on("a", lock.Exclusive), on("b", lock.Exclusive)))
		later := w.hold(wants(on("a", lock.Exclusive)))
		pause(settle)
		assert.False(w, later.granted.Load())
	})
}

func TestNextCallerWaitsAtTheServerUnlessTheHolderIsLasting(t *testing.T) {
	for lasting, want := range map[bool]int{false: 1, true: 0} {
		simulate(t, func(w *world) {
			holder := wants(on("a", lock.Exclusive))
			holder.lasting = lasting
			w.hold(holder)
			for range 3 {
				w.hold(wants(on("a", lock.Exclusive)))
			}
			pause(settle)
			assert.Equal(w, want, w.server.mostWaiting)
			assert.Len(w, w.queue.Waiters(lock.Key{Name: "a"}), 3-want)
		})
	}
}

// Both places at the server go to callers that hold "a" and wait for other names.
func TestNameThatComesFreeUnnoticedIsGranted(t *testing.T) {
	simulate(t, func(w *world) {
		for _, name := range []string{"b", "c"} {
			w.hold(rival(on(name, lock.Exclusive)))
			w.hold(wants(on("a", lock.Shared), on(name, lock.Exclusive)))
		}
		exclusive := w.hold(rival(on("a", lock.Exclusive)))
		late := w.hold(wants(on("a", lock.Shared)))
		pause(settle)
		require.False(w, late.granted.Load())
		exclusive.leave()
		pause(probeInterval + 2*roundTrip)
		assert.True(w, late.granted.Load())
	})
}

func TestShortTimeoutDoesNotWaitForTheNextProbe(t *testing.T) {
	simulate(t, func(w *world) {
		holder := wants(on("z", lock.Shared))
		holder.lasting = true
		w.hold(holder)
		w.hold(rival(on("a", lock.Exclusive)))
		w.hold(wants(on("a", lock.Exclusive), on("z", lock.Exclusive)))
		hurried := wants(on("z", lock.Shared))
		hurried.wait = probeInterval / 5
		assert.True(w, w.hold(hurried).granted.Load())
	})
}

func TestSerialQueueAdmitsOneCallerAtATime(t *testing.T) {
	simulate(t, func(w *world) {
		w.queue = New(func(lock.Mode) lock.Mode { return lock.Exclusive }, true)
		first, second := w.hold(wants(on("a", lock.Shared))), w.hold(wants(on("b", lock.Shared)))
		pause(settle)
		require.False(w, second.granted.Load())
		first.leave()
		pause(2 * roundTrip)
		assert.True(w, second.granted.Load())
	})
}
