package testdb

import "testing"

// RowWaiters counts the database's sessions that wait for a row of the lock table, and may go on waiting.
func (d *Database) RowWaiters(tb testing.TB) int {
	tb.Helper()
	return len(d.sessions(tb, map[Engine]string{
		Postgres: "SELECT pid FROM pg_stat_activity WHERE datname = ? AND wait_event_type = 'Lock' AND query LIKE '%applock.statement_timeout%'",
		// InnoDB's own list of transactions is not refreshed while somebody keeps reading it.
		MySQL: "SELECT id FROM information_schema.PROCESSLIST WHERE db = ? AND info LIKE '%wait_timeout = 1%INSERT INTO%' AND time_ms > 20",
	}[d.Engine]))
}
