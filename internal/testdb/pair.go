package testdb

import (
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// Commit says whether a primary waits for its standby.
type Commit bool

// Synchronous is semi-synchronous replication on MariaDB, with a timeout of hours.
const (
	Asynchronous Commit = false
	Synchronous  Commit = true
)

// Pair is one database on a primary and its standby. Its methods are for one goroutine at a time.
type Pair struct {
	// Primary and Standby change places in Promote and Switchover. Each keeps its address.
	Primary, Standby *Database

	commit Commit
	steps  replication
	link   *Proxy // from the standby to the primary
}

// replication is what differs between the engines.
type replication interface {
	// follow starts standby, which is stopped and has no data, as a copy of primary that follows it through port.
	follow(tb testing.TB, standby, primary *Database, port string)
	makeSynchronous(tb testing.TB, primary *server)
	catchUp(tb testing.TB, standby, primary *server)
	pause(tb testing.TB, standby *server)
	resume(tb testing.TB, standby *server)
	promote(tb testing.TB, standby *Database)
}

// NewPair starts PostgreSQL with a streaming standby, or MariaDB with a read_only replica. On
// MariaDB the DSNs are of a user who has every privilege but that of writing despite read_only.
func NewPair(tb testing.TB, e Engine, commit Commit) *Pair {
	tb.Helper()
	p := &Pair{commit: commit}
	switch e {
	case Postgres:
		p.steps, p.Primary = postgresReplication{}, privateServer(tb, e, "standby").newDatabase(tb)
	case MySQL:
		p.steps, p.Primary = &mariaReplication{}, newMariaPrimary(tb)
	default:
		tb.Skipf("the tests cannot replicate %s", e)
	}
	p.Primary.private = true
	s, err := unstarted(e)
	require.NoError(tb, err)
	tb.Cleanup(s.close)
	p.Standby, p.link = p.Primary.on(tb, s), startProxy(tb, p.Primary)
	p.Rebuild(tb)
	return p
}

// Rebuild replaces Standby, running or not, with a new copy of Primary that follows it. Call it
// after Promote or Switchover to be able to change roles again.
func (p *Pair) Rebuild(tb testing.TB) {
	tb.Helper()
	p.Standby.Crash(tb)
	require.NoError(tb, os.RemoveAll(p.Standby.server.process.path("data")))
	p.link.Cut()
	p.link.PointAt(tb, p.Primary)
	p.steps.follow(tb, p.Standby, p.Primary, portOf(p.link.listener))
	if p.commit == Synchronous {
		p.steps.makeSynchronous(tb, p.Primary.server)
	}
	p.CatchUp(tb)
}

// CatchUp returns once Standby shows all that Primary has committed.
func (p *Pair) CatchUp(tb testing.TB) {
	tb.Helper()
	p.steps.catchUp(tb, p.Standby.server, p.Primary.server)
}

// PauseReplay makes Standby lag until resume. It still receives the changes, so a promotion loses none.
func (p *Pair) PauseReplay(tb testing.TB) (resume func()) {
	tb.Helper()
	standby := p.Standby.server
	p.steps.pause(tb, standby)
	return sync.OnceFunc(func() { p.steps.resume(tb, standby) })
}

// StallReplication keeps changes from reaching Standby until resume, which must come before Rebuild.
// Synchronous commits wait, and a promotion loses asynchronous ones.
func (p *Pair) StallReplication() (resume func()) { return p.link.Stall() }

// Promote makes Standby the primary, with all that it has received. It does nothing to the old
// primary: for a failover, crash that first. Until Rebuild, commits on the new primary wait for
// nobody, and synchronous ones on the old primary never end.
func (p *Pair) Promote(tb testing.TB) {
	tb.Helper()
	p.steps.promote(tb, p.Standby)
	p.Primary, p.Standby = p.Standby, p.Primary
}

// Switchover makes Primary read-only, and promotes Standby once that has caught up. The old primary
// stays up and keeps its connections.
func (p *Pair) Switchover(tb testing.TB) {
	tb.Helper()
	p.Primary.SetReadOnly(tb, true)
	p.CatchUp(tb)
	p.Promote(tb)
}
