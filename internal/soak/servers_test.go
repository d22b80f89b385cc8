package soak_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gorm-applock/applock/internal/testdb"
)

// servers are where the database is: on one server, on a pair with synchronous replication, or on
// two Galera nodes.
type servers struct {
	// db is on a server that takes writes.
	db     *testdb.Database
	pair   *testdb.Pair
	galera *testdb.Galera
	// lockTable says that the locks are rows, and not the server's.
	lockTable bool
}

func newPair(t *testing.T, engine testdb.Engine, lockTable bool) servers {
	pair := testdb.NewPair(t, engine, testdb.Synchronous)
	return servers{db: pair.Primary, pair: pair, lockTable: lockTable}
}

func newGalera(t *testing.T) servers {
	galera := testdb.NewGalera(t)
	return servers{db: galera.Nodes[0], galera: galera, lockTable: true}
}

// faultKinds are the faults that can happen to these servers and their clients.
func (s servers) faultKinds() []fault {
	switch {
	case s.galera != nil:
		return slices.Concat(commonFaults, galeraFaults)
	case s.pair != nil:
		return slices.Concat(commonFaults, []fault{restart}, pairFaults)
	default:
		return slices.Concat(commonFaults, []fault{restart})
	}
}

// writers are the servers that have clients.
func (s servers) writers() []*testdb.Database {
	if s.galera != nil {
		return s.galera.Nodes[:]
	}
	return []*testdb.Database{s.db}
}

// home is the server that a worker dials while all are up.
func (s servers) home(worker int) *testdb.Database { return s.writers()[worker%len(s.writers())] }

// writerAt returns the index among writers of a connection's server.
func (s servers) writerAt(p place) int {
	if s.galera != nil && strings.Contains(s.galera.Nodes[1].DSN, fmt.Sprintf(":%d)", p.Port)) {
		return 1
	}
	return 0
}

// catchUp returns once db shows all that any writer has committed.
func (s servers) catchUp(t *testing.T) {
	if s.galera != nil {
		s.galera.CatchUp(t)
	}
}
