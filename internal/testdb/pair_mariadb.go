package testdb

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

type mariaReplication struct{ copies int }

func mariaReplicationArgs(serverID int) []string {
	return []string{fmt.Sprint("--server-id=", serverID), "--log-bin=binlog", "--relay-log=relay", "--binlog-format=ROW", "--log-slave-updates",
		"--rpl-semi-sync-slave-enabled", "--rpl-semi-sync-slave-kill-conn-timeout=1",
		"--rpl-semi-sync-master-wait-point=AFTER_SYNC", "--rpl-semi-sync-master-timeout=36000000"}
}

func newMariaPrimary(tb testing.TB) *Database {
	tb.Helper()
	s := privateServer(tb, MySQL, "replica", mariaReplicationArgs(1)...)
	s.exec(tb, "CREATE USER app", "GRANT ALL ON *.* TO app WITH GRANT OPTION", "REVOKE READ_ONLY ADMIN ON *.* FROM app")
	d := s.newDatabase(tb)
	d.DSN = strings.Replace(d.DSN, "root@", "app@", 1)
	return d
}

func (m *mariaReplication) follow(tb testing.TB, standby, primary *Database, port string) {
	tb.Helper()
	s, p := standby.server, standby.server.process
	_, err := prepareMariaDB(p)
	require.NoError(tb, err)
	m.copies++
	p.command = append(p.command, mariaReplicationArgs(1+m.copies)...)
	require.NoError(tb, s.launch())
	need(tb, "replica", p.run("mariadb-dump", "--no-defaults", "-h127.0.0.1", "-P"+primary.server.process.port, "-uroot", "--result-file=dump.sql",
		"--single-transaction", "--master-data", "--gtid", "--routines", "--system=users", "--insert-ignore", "--databases", primary.name))
	need(tb, "replica", p.run("mariadb", "--no-defaults", "-h127.0.0.1", "-P"+p.port, "-uroot", "--init-command=SET sql_log_bin = 0", "-e", "source dump.sql"))
	standby.SetReadOnly(tb, true)
	s.exec(tb, "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = "+port+", MASTER_USER = 'root', MASTER_USE_GTID = slave_pos, MASTER_CONNECT_RETRY = 1",
		"START SLAVE")
	s.awaitStatus(tb, "Slave_running", "ON")
}

func (*mariaReplication) makeSynchronous(tb testing.TB, primary *server) {
	tb.Helper()
	primary.set(tb, "rpl_semi_sync_master_enabled", "on")
	primary.awaitStatus(tb, "Rpl_semi_sync_master_status", "ON")
}

func (*mariaReplication) catchUp(tb testing.TB, standby, primary *server) {
	tb.Helper()
	standby.awaitGTID(tb, primary.text(tb, "SELECT @@gtid_binlog_pos"))
}

func (*mariaReplication) pause(tb testing.TB, standby *server) {
	tb.Helper()
	standby.exec(tb, "STOP SLAVE SQL_THREAD")
}

func (*mariaReplication) resume(tb testing.TB, standby *server) {
	tb.Helper()
	standby.exec(tb, "START SLAVE SQL_THREAD")
}

func (*mariaReplication) promote(tb testing.TB, standby *Database) {
	tb.Helper()
	s := standby.server
	s.exec(tb, "START SLAVE SQL_THREAD", "STOP SLAVE IO_THREAD")
	var status struct {
		Received string `gorm:"column:Gtid_IO_Pos"`
	}
	require.NoError(tb, s.admin.Raw("SHOW SLAVE STATUS").Scan(&status).Error)
	s.awaitGTID(tb, status.Received)
	s.exec(tb, "STOP SLAVE", "RESET SLAVE ALL")
	// The next copy starts from the binary log's position, which is empty until something is logged.
	s.exec(tb, "DROP DATABASE IF EXISTS promoted")
	standby.SetReadOnly(tb, false)
}

func (s *server) awaitGTID(tb testing.TB, position string) {
	tb.Helper()
	s.await(tb, "SELECT MASTER_GTID_WAIT(?, 1) = 0", position)
}

// awaitStatus uses SHOW, which a Galera node answers even if it is not ready.
func (s *server) awaitStatus(tb testing.TB, name, want string) {
	tb.Helper()
	await(tb, name+" = "+want, func() bool {
		var status struct{ Value string }
		require.NoError(tb, s.admin.Raw("SHOW GLOBAL STATUS LIKE '"+name+"'").Scan(&status).Error)
		return status.Value == want
	})
}
