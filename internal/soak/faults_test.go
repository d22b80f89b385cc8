package soak_test

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
)

const (
	// survivors is how many workers are never killed, so that their leaks add up.
	survivors = 2
	// longStall outlasts the plugin's clean-up, the lock timeout, two heartbeats and the relay's lease.
	longStall = 6 * time.Second
	// waitersChance is the time in which a successor that did not wait for Fence would write.
	waitersChance = 30 * time.Millisecond
)

type fault struct {
	name string
	// cause says whether the fault is known to have struck.
	cause func(s strike) bool
	// Slow faults skip rounds: one comes in round first, and then once in every so many.
	first, every int
}

var commonFaults = []fault{
	{"kill-worker", strike.killWorker, 0, 1},
	{"kill-worker-at-commit", strike.killWorkerAtCommit, 0, 1},
	{"kill-session", strike.killSession, 0, 1},
	{"cancel-holder", strike.cancelHolder, 0, 1},
	{"cancel-at-random", strike.cancelAtRandom, 0, 1},
	{"cut", strike.cut, 0, 1},
	{"cut-before-commit", func(s strike) bool { return s.await(s.proxy.CutAtCommit(false)) }, 0, 1},
	{"cut-after-commit", func(s strike) bool { return s.await(s.proxy.CutAtCommit(true)) }, 0, 1},
	{"stall", func(s strike) bool { return s.stall(s.shortStall()) }, 0, 1},
	{"stall-at-commit", func(s strike) bool { return s.stallAtCommit(s.shortStall()) }, 0, 1},
	{"freeze", func(s strike) bool { return s.freezeHolder(s.shortStall()) }, 0, 1},
	{"takeover-before-fence", func(s strike) bool { return s.takeOver(beforeFence, false) }, 0, 1},
	{"takeover-after-fence", func(s strike) bool { return s.takeOver(beforeWrite, false) }, 0, 1},
	{"frozen-takeover-before-fence", func(s strike) bool { return s.takeOver(beforeFence, true) }, 0, 1},
	{"frozen-takeover-after-fence", func(s strike) bool { return s.takeOver(beforeWrite, true) }, 0, 1},
	{"long-stall", func(s strike) bool { return s.stall(longStall) }, 5, 20},
	{"long-stall-at-commit", func(s strike) bool { return s.stallAtCommit(longStall) }, 10, 20},
	{"long-freeze", func(s strike) bool { return s.freezeHolder(longStall) }, 15, 20},
}

var restart = fault{"restart-server", strike.restartServer, 0, 3}

// schedule deals the kinds in shuffled rounds, so that a short run has them all but the long ones.
func schedule(kinds []fault, n int, random *rand.Rand) (faults []fault) {
	for round := 0; len(faults) < n; round++ {
		for _, i := range random.Perm(len(kinds)) {
			if f := kinds[i]; round%f.every == f.first {
				faults = append(faults, f)
			}
		}
	}
	return faults[:n]
}

// strike is one try at a fault, aimed at one worker.
type strike struct {
	*cluster
	*node
	target int
	random *rand.Rand
}

func (c *cluster) inject(f fault, random *rand.Rand) {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		require.False(c.t, c.t.Failed(), "stopped before %s", f.name)
		if f.cause(strike{cluster: c, random: random}.among(0)) {
			return
		}
	}
	require.FailNow(c.t, "a fault never struck", f.name)
}

// among aims at one of the workers from first on.
func (s strike) among(first int) strike {
	s.target = first + s.random.IntN(len(s.nodes)-first)
	s.node = s.nodes[s.target]
	return s
}

func (s strike) rival() int { return (s.target + 1) % len(s.nodes) }

// holder starts a request on one of the paths, and stops it between its reads and writes. It is
// nil if the request did not get that far.
func (s strike) holder(paths []path) *call {
	r := s.newRequest(s.random, pick(s.random, paths))
	r.Pause = beforeWrite
	if c := s.start(s.target, r); c.awaitPause() {
		return c
	}
	return nil
}

// harm does something to a holder that it must not survive.
func (s strike) harm(paths []path, do func(victim *call)) bool {
	victim := s.holder(paths)
	if victim == nil {
		return false
	}
	do(victim)
	victim.signal(resume)
	s.requireFailure(victim)
	return true
}

// requireFailure allows a leader to succeed in a later term.
func (s strike) requireFailure(victim *call) {
	e := victim.wait()
	require.False(s.t, e.Outcome == acknowledged && e.Term == victim.paused.Term, "a holder outlived its worker, session or context: %+v", e)
}

// await fails on a timeout: under load every worker commits, and an armed proxy would
// strike later, uncounted.
func (s strike) await(signal <-chan struct{}) bool {
	select {
	case <-signal:
	case <-time.After(patience):
		require.FailNow(s.t, "the worker sent no COMMIT")
	}
	return true
}

func (s strike) replaceWorker() {
	s.process.Load().kill()
	s.respawn(s.node)
}

func (s strike) killWorker() bool {
	s = s.among(survivors)
	return s.harm(allPaths, func(*call) { s.replaceWorker() })
}

func (s strike) killWorkerAtCommit() bool {
	s = s.among(survivors)
	stalled, release := s.proxy.StallAtCommit()
	s.await(stalled)
	s.process.Load().kill()
	release()
	s.respawn(s.node)
	return true
}

func (s strike) killSession() bool {
	return s.harm(allPaths, func(victim *call) { s.endSession(victim.paused.Place) })
}

func (s strike) endSession(p place) {
	db := s.writers()[s.writerAt(p)]
	db.Kill(s.t, p.Session)
	require.Eventually(s.t, func() bool { return !slices.Contains(db.Sessions(s.t), p.Session) }, patience, time.Millisecond)
}

func (s strike) restartServer() bool {
	return s.harm(allPaths, func(*call) {
		s.db.Restart(s.t)
		if s.pair != nil {
			s.pair.CatchUp(s.t) // recovery shows commits that the standby has yet to get
		}
	})
}

func (s strike) cut() bool { return s.harm(allPaths, func(*call) { s.proxy.Cut() }) }

// cancelHolder picks a transfer, as a handle outlasts the context that it was taken with.
func (s strike) cancelHolder() bool {
	return s.harm(transferPaths, func(victim *call) { victim.signal(cancel) })
}

// cancelAtRandom lands anywhere from the queue to COMMIT, or too late to count.
func (s strike) cancelAtRandom() bool {
	r := s.newRequest(s.random, pick(s.random, allPaths))
	r.CancelAfter = 1 + time.Duration(s.random.Int64N(int64(10*time.Millisecond)))
	return s.start(s.target, r).wait().Canceled
}

func (s strike) shortStall() time.Duration {
	return time.Duration(10+s.random.IntN(190)) * time.Millisecond
}

// stall silences the network under a request that holds its locks and has yet to write.
func (s strike) stall(length time.Duration) bool {
	victim := s.holder(allPaths)
	if victim == nil {
		return false
	}
	release := s.proxy.Stall()
	victim.signal(resume)
	s.endure(length)
	release()
	victim.wait()
	return true
}

func (s strike) stallAtCommit(length time.Duration) bool {
	stalled, release := s.proxy.StallAtCommit()
	defer release()
	s.await(stalled)
	s.endure(length)
	return true
}

// freezeHolder stops a holder's whole process, which keeps its connections and so its locks.
func (s strike) freezeHolder(length time.Duration) bool {
	victim := s.holder(allPaths)
	if victim == nil {
		return false
	}
	thaw := s.process.Load().freeze()
	victim.signal(resume)
	time.Sleep(length)
	thaw()
	victim.wait()
	return true
}

// takeOver ends the session that has a holder's session lock, but not that of its transaction, as
// the server's idle limit does, or lets its lease expire. Another worker then asks for the name, first
// with a try and then with a wait, before the old holder goes on to write.
func (s strike) takeOver(at pausePoint, frozen bool) bool {
	name := shardName(s.random.IntN(shardCount))
	start := func(node int, p path, at pausePoint) *call {
		return s.start(node, request{ID: s.lastID.Add(1), Path: p, Pause: at, Hold: hold{Name: name, IgnoreLoss: true}})
	}
	victim := start(s.target, pick(s.random, sessionPaths), at)
	if !victim.awaitPause() {
		return false
	}
	thaw := func() {}
	if frozen {
		thaw = s.process.Load().freeze()
	}
	s.catchUp(s.t)
	locks, err := applock.Inspect(s.admin, name)
	require.NoError(s.t, err)
	holder := slices.IndexFunc(locks, func(l applock.LockInfo) bool { return l.Granted })
	if holder >= 0 && s.lockTable {
		s.outlastLease(locks[holder], frozen)
	} else if holder >= 0 {
		s.endSession(place{Session: locks[holder].SessionID})
	}
	tried := start(s.rival(), viaTry, "").wait().Outcome
	waiter := start(s.rival(), pick(s.random, []path{viaSessionLock, viaHandle, viaLead}), "")
	time.Sleep(waitersChance)
	thaw()
	victim.signal(resume)
	s.requireFailure(victim)
	waiter.wait()
	// Without Fence, nothing should hold up the rival.
	return holder >= 0 && (tried == acknowledged || tried == busy && !s.settings.NoFence)
}

// endure lets a stall last. The worker's callers give up early in every long one, and in
// half of the others.
func (s strike) endure(length time.Duration) {
	time.Sleep(length / 20)
	if length == longStall || s.random.IntN(2) == 0 {
		s.process.Load().send(command{Verb: cancelAll})
	}
	time.Sleep(length - length/20)
}
