package soak_test

import "time"

var galeraFaults = []fault{
	{"kill-node", strike.killNode, 0, 3},
	{"apply-lag", strike.lagNode, 0, 1},
}

// killNode crashes the node of a holder's transaction, and brings it back once the other works alone.
func (s strike) killNode() bool {
	var rejoin func()
	var killed int
	struck := s.harm(allPaths, func(victim *call) {
		killed = s.writerAt(victim.paused.Place)
		for _, n := range s.nodes {
			n.proxy.PointAt(s.t, s.galera.Nodes[1-killed])
		}
		rejoin = s.galera.Kill(s.t, killed)
	})
	if !struck {
		return false
	}
	s.requireEveryWorkerWrites()
	rejoin()
	for number, n := range s.nodes {
		n.proxy.PointAt(s.t, s.home(number))
	}
	// One worker moves back at once. The pool of the other will have connections to both nodes.
	s.nodes[killed].proxy.Cut()
	return true
}

// lagNode keeps one node from applying what the other commits, while its clients go on.
func (s strike) lagNode() bool {
	resume := s.galera.PauseApply(s.t, s.random.IntN(len(s.galera.Nodes)))
	time.Sleep(s.shortStall())
	resume()
	return true
}
