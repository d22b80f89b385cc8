package testdb

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// pgpoolConfig leaves load balancing at its defaults. The sockets' folder has two names, by version.
const pgpoolConfig = `backend_clustering_mode = 'streaming_replication'
listen_addresses = '127.0.0.1'
port = %[1]s
pcp_listen_addresses = ''
socket_dir = '%[2]s'
unix_socket_directories = '%[2]s'
pcp_socket_dir = '%[2]s'
wd_ipc_socket_dir = '%[2]s'
logdir = '%[2]s'
pid_file_name = '%[2]s/pid'
pool_passwd = ''
num_init_children = 64
sr_check_user = 'postgres'
backend_hostname0 = '127.0.0.1'
backend_port0 = %[3]s
backend_weight0 = 1
backend_hostname1 = '127.0.0.1'
backend_port1 = %[4]s
backend_weight1 = 1
`

// Pgpool returns the database behind Pgpool-II, which sends the reads of about half its sessions to
// Standby. It serves 64 connections at a time, and does not follow a change of roles.
func (p *Pair) Pgpool(tb testing.TB) *Database {
	tb.Helper()
	if p.Primary.Engine != Postgres {
		tb.Skip("Pgpool-II serves only PostgreSQL")
	}
	pgpool, err := newProcess()
	require.NoError(tb, err)
	probe := &server{engine: Postgres, process: pgpool}
	tb.Cleanup(probe.close)
	config := fmt.Sprintf(pgpoolConfig, pgpool.port, pgpool.dir, p.Primary.server.process.port, p.Standby.server.process.port)
	require.NoError(tb, os.WriteFile(pgpool.path("pgpool.conf"), []byte(config), 0o644))
	pgpool.command = []string{"pgpool", "-n", "-f", pgpool.path("pgpool.conf"), "-F", os.DevNull}
	pooled := p.Primary.via(tb, pgpool.address())
	probe.dsn = pooled.DSN
	need(tb, "pgpool", probe.launch())
	probe.disconnect()
	return pooled
}
