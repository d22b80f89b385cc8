package soak_test

import (
	"slices"
	"testing"

	"github.com/gorm-applock/applock/internal/testdb"
)

// servers are where the database is: on one server, or on a pair with synchronous replication.
type servers struct {
	// db is on a server that takes writes.
	db   *testdb.Database
	pair *testdb.Pair
}

func newPair(t *testing.T, engine testdb.Engine) servers {
	pair := testdb.NewPair(t, engine, testdb.Synchronous)
	return servers{db: pair.Primary, pair: pair}
}

// faultKinds are the faults that can happen to these servers and their clients.
func (s servers) faultKinds() []fault {
	if s.pair != nil {
		return slices.Concat(commonFaults, pairFaults)
	}
	return commonFaults
}
