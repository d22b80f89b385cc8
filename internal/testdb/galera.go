package testdb

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

const galeraProvider = "/usr/lib/galera/libgalera_smm.so"

// Galera is one database on two MariaDB nodes that both take writes. Its methods take a node's
// index, and are for one goroutine at a time. Only one node may be killed, isolated or paused at a time.
type Galera struct{ Nodes [2]*Database }

// NewGalera starts the nodes, which takes several seconds.
func NewGalera(tb testing.TB) *Galera {
	tb.Helper()
	skipUnlisted(tb, MySQL)
	_, noProvider := os.Stat(galeraProvider)
	_, noRsync := exec.LookPath("rsync")
	if err := errors.Join(noProvider, noRsync); err != nil {
		need(tb, "galera", fmt.Errorf("%w: %w", errAbsent, err))
	}
	port := func() string {
		port, err := freePort()
		require.NoError(tb, err)
		return port
	}
	group := [2]string{port(), port()}
	args := func(node int, more ...string) []string {
		return append([]string{"--wsrep-on", "--wsrep-provider=" + galeraProvider, "--binlog-format=ROW", "--innodb-autoinc-lock-mode=2",
			"--wsrep-cluster-name=applock" + group[0], fmt.Sprint("--wsrep-node-name=node", node), "--wsrep-node-address=127.0.0.1:" + group[node],
			"--wsrep-cluster-address=gcomm://127.0.0.1:" + group[1-node],
			"--wsrep-sst-receive-address=127.0.0.1:" + port(),
			"--wsrep-provider-options=gmcast.listen_addr=tcp://127.0.0.1:" + group[node] + ";ist.recv_addr=127.0.0.1:" + port() +
				";gcache.size=8M;gcache.recover=no;gcs.fc_limit=100000;pc.recovery=no;evs.keepalive_period=PT0.3S;evs.inactive_check_period=PT0.2S",
		}, more...)
	}
	first := privateServer(tb, MySQL, "galera", args(0, "--wsrep-new-cluster")...)
	first.process.command = first.process.command[:len(first.process.command)-1] // a restart joins the other node
	first.awaitStatus(tb, "wsrep_local_state_comment", "Synced")
	second := privateServer(tb, MySQL, "galera", args(1)...)
	second.awaitStatus(tb, "wsrep_local_state_comment", "Synced")
	d := first.newDatabase(tb)
	d.private = true
	first.exec(tb, galeraGate...)
	g := &Galera{[2]*Database{d, d.on(tb, second)}}
	g.CatchUp(tb)
	return g
}

// galeraGate is a table whose changes stop the applier of a node that has slow_launch_time = 0,
// a setting that does nothing else of note. A lock would not do, as the applier aborts its holder.
var galeraGate = []string{
	"CREATE DATABASE testdb",
	"CREATE TABLE testdb.gate (id serial PRIMARY KEY)",
	"CREATE TRIGGER testdb.wait BEFORE INSERT ON testdb.gate FOR EACH ROW WHILE @@global.slow_launch_time = 0 DO DO SLEEP(0.01); END WHILE",
}

// CatchUp returns once each node shows all that the other has committed. Both must be ready.
func (g *Galera) CatchUp(tb testing.TB) {
	tb.Helper()
	for _, node := range g.Nodes {
		node.server.exec(tb, "SET STATEMENT wsrep_sync_wait = 1 FOR SELECT count(*) FROM mysql.gtid_slave_pos")
	}
}

// PauseApply makes a node lag until resume. Its clients read old rows and can run writes, but
// their commits wait, as Galera commits in one order.
func (g *Galera) PauseApply(tb testing.TB, node int) (resume func()) {
	tb.Helper()
	s := g.Nodes[node].server
	s.exec(tb, "SET GLOBAL slave_run_triggers_for_rbr = ENFORCE, GLOBAL slow_launch_time = 0")
	g.Nodes[1-node].server.exec(tb, "INSERT INTO testdb.gate VALUES ()")
	return sync.OnceFunc(func() {
		s.exec(tb, "SET GLOBAL slave_run_triggers_for_rbr = DEFAULT, GLOBAL slow_launch_time = DEFAULT")
	})
}

// Kill crashes a node, and returns when the other takes writes alone. rejoin starts it again, with
// a full copy of the data, which takes several seconds.
func (g *Galera) Kill(tb testing.TB, node int) (rejoin func()) {
	tb.Helper()
	d := g.Nodes[node]
	return g.without(tb, node, func() { d.Crash(tb) }, func() { d.Restart(tb) })
}

// Isolate cuts a node off until rejoin. It keeps its clients, and has wsrep_ready = OFF. The other
// takes writes alone.
func (g *Galera) Isolate(tb testing.TB, node int) (rejoin func()) {
	tb.Helper()
	s := g.Nodes[node].server
	return g.without(tb, node, func() {
		s.setProvider(tb, "gmcast.isolate=1")
		s.awaitStatus(tb, "wsrep_ready", "OFF")
	}, func() { s.setProvider(tb, "gmcast.isolate=0") })
}

// without first gives the other node the majority, as a third node would.
func (g *Galera) without(tb testing.TB, node int, leave, comeBack func()) (rejoin func()) {
	tb.Helper()
	gone, stays := g.Nodes[node].server, g.Nodes[1-node].server
	stays.setProvider(tb, "pc.weight=2")
	stays.awaitStatus(tb, "wsrep_cluster_weight", "3")
	stays.setProvider(tb, "evs.suspect_timeout=PT1S")
	gone.setProvider(tb, "evs.suspect_timeout=PT1S")
	leave()
	stays.awaitStatus(tb, "wsrep_cluster_size", "1")
	stays.setProvider(tb, "evs.suspect_timeout=PT5S")
	stays.awaitStatus(tb, "wsrep_ready", "ON")
	return sync.OnceFunc(func() {
		comeBack()
		gone.setProvider(tb, "evs.suspect_timeout=PT5S")
		for _, s := range []*server{gone, stays} {
			s.awaitStatus(tb, "wsrep_cluster_size", "2")
			s.awaitStatus(tb, "wsrep_local_state_comment", "Synced")
		}
		stays.setProvider(tb, "pc.weight=1")
		stays.awaitStatus(tb, "wsrep_cluster_weight", "2")
	})
}

func (s *server) setProvider(tb testing.TB, option string) {
	tb.Helper()
	s.exec(tb, "SET GLOBAL wsrep_provider_options = '"+option+"'")
}
