package soak_test

import (
	"fmt"
	"time"

	"github.com/stretchr/testify/require"
)

var pairFaults = []fault{
	{"switchover", strike.switchover, 0, 4},
	{"failover", strike.failover, 0, 4},
	promotion,
}

var promotion = fault{"promotion-beside-primary", strike.promoteBesidePrimary, 0, 4}

// pointAtPrimary has new connections go to the pair's present primary.
func (c *cluster) pointAtPrimary() {
	c.db = c.pair.Primary
	c.admin = c.open(c.db)
	for _, n := range c.nodes {
		n.proxy.PointAt(c.t, c.db)
	}
}

// failover crashes the primary under a holder.
func (s strike) failover() bool {
	struck := s.harm(allPaths, func(*call) {
		s.db.Crash(s.t)
		s.pair.Promote(s.t)
		s.pointAtPrimary()
	})
	if struck {
		s.pair.Rebuild(s.t)
	}
	return struck
}

// switchover demotes the primary under a holder. Every worker must reach the new primary while its
// connections to the old one are still open.
func (s strike) switchover() bool {
	victim := s.holder(allPaths)
	if victim == nil {
		return false
	}
	s.pair.Switchover(s.t)
	s.pointAtPrimary()
	victim.signal(resume)
	s.requireEveryWorkerWrites()
	s.pair.Rebuild(s.t) // which ends the commits that wait on the old primary
	s.requireFailure(victim)
	return true
}

func (s strike) requireEveryWorkerWrites() {
	for node := range s.nodes {
		require.NoError(s.t, eventually(func() error {
			r := s.newRequest(s.random, viaAppLocks)
			r.CancelAfter = 5 * time.Second
			if e := s.start(node, r).wait(); e.Outcome != acknowledged {
				return fmt.Errorf("worker %d has found no server that takes writes: %s", node, e.Error)
			}
			return nil
		}))
	}
}

// promoteBesidePrimary promotes the standby and tells the primary nothing. A holder keeps its lock
// and a fenced transaction there. Another worker takes the name on the new primary, and then the
// old holder calls Fence there too.
func (s strike) promoteBesidePrimary() bool {
	h := hold{Name: shardName(s.random.IntN(shardCount)), IgnoreLoss: true}
	victim := s.start(s.target, request{ID: s.lastID.Add(1), Path: pick(s.random, sessionPaths), Pause: beforeMove, Hold: h})
	if !victim.awaitPause() {
		return false
	}
	s.pair.Promote(s.t)
	s.pointAtPrimary()
	for _, n := range s.nodes {
		if n != s.node {
			n.proxy.Cut()
		}
	}
	succeeded := s.askOnNewPrimary(h)
	victim.signal(resume)
	move := victim.wait()
	s.t.Logf("after the promotion: the name has a new holder, %t; the old one knew nothing, %t; its write gave: %s", succeeded, move.StillHeld, move.Error)
	s.pair.Rebuild(s.t)
	victim.wait()
	// A lease is on both servers, so its holder either keeps it or knows of the loss.
	return move.Moved && (s.lockTable || succeeded && move.StillHeld)
}

// askOnNewPrimary reports whether the rival got the name, and wrote under it.
func (s strike) askOnNewPrimary(h hold) bool {
	for range poolSize + 1 { // each connection that was cut can fail a request
		r := request{ID: s.lastID.Add(1), Path: viaLead, Hold: h}
		if s.lockTable {
			r.CancelAfter = 2 * leaseTerm
		}
		if e := s.start(s.rival(), r).wait(); e.Outcome == acknowledged || e.Canceled {
			return !e.Canceled
		}
	}
	return false
}
