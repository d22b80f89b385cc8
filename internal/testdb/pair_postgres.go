package testdb

import (
	"testing"

	"github.com/stretchr/testify/require"
)

type postgresReplication struct{}

func (postgresReplication) follow(tb testing.TB, standby, primary *Database, port string) {
	tb.Helper()
	primary.server.set(tb, "synchronous_standby_names", "") // or the copy would wait after its promotion
	need(tb, "standby", standby.server.process.run("pg_basebackup", "-D", "data", "-d", "host=127.0.0.1 user=postgres sslmode=disable port="+port,
		"--write-recovery-conf", "--checkpoint=fast", "--wal-method=fetch", "--no-sync", "--no-manifest"))
	require.NoError(tb, standby.server.launch())
	primary.server.await(tb, "SELECT count(*) > 0 FROM pg_stat_replication WHERE state = 'streaming'")
}

func (postgresReplication) makeSynchronous(tb testing.TB, primary *server) {
	tb.Helper()
	primary.set(tb, "synchronous_standby_names", "*")
	primary.await(tb, "SELECT count(*) > 0 FROM pg_stat_replication WHERE sync_state = 'sync'")
	primary.exec(tb, "CHECKPOINT") // sessions learn of the setting from the checkpointer
}

func (postgresReplication) catchUp(tb testing.TB, standby, primary *server) {
	tb.Helper()
	standby.await(tb, "SELECT pg_last_wal_replay_lsn() >= ?::pg_lsn", primary.text(tb, "SELECT pg_current_wal_flush_lsn()::text"))
}

func (postgresReplication) pause(tb testing.TB, standby *server) {
	tb.Helper()
	standby.exec(tb, "SELECT pg_wal_replay_pause()")
	standby.await(tb, "SELECT pg_get_wal_replay_pause_state() = 'paused'")
}

func (postgresReplication) resume(tb testing.TB, standby *server) {
	tb.Helper()
	standby.exec(tb, "SELECT pg_wal_replay_resume()")
}

func (postgresReplication) promote(tb testing.TB, standby *Database) {
	tb.Helper()
	require.Equal(tb, "true", standby.server.text(tb, "SELECT pg_promote()::text"))
}
