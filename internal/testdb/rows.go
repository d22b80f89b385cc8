package testdb

import "testing"

// RowWaiters counts the database's sessions that wait for a row of the lock table, and may go on waiting.
func (d *Database) RowWaiters(tb testing.TB) int {
	tb.Helper()
	query := "SELECT pid FROM pg_stat_activity WHERE datname = ? AND wait_event_type = 'Lock' AND query LIKE '%applock.statement_timeout%'"
	if d.MariaDB { // InnoDB's own list of transactions is not refreshed while somebody keeps reading it
		query = "SELECT id FROM information_schema.PROCESSLIST WHERE db = ? AND info LIKE '%wait_timeout = 1%INSERT INTO%' AND time_ms > 20"
	} else if d.Engine == MySQL {
		query = "SELECT thread_id FROM performance_schema.data_locks WHERE object_schema = ? AND lock_status = 'WAITING'"
	}
	return len(d.sessions(tb, query))
}
