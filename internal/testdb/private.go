package testdb

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// own returns the server of a database from NewPrivate or of a cluster, which a test may harm.
func (d *Database) own(tb testing.TB) *server {
	tb.Helper()
	require.True(tb, d.private, "this needs a database from NewPrivate, NewPair or NewGalera")
	return d.server
}

// Crash stops a private server with no clean shutdown.
func (d *Database) Crash(tb testing.TB) {
	tb.Helper()
	d.own(tb).disconnect()
	d.server.process.crash()
}

// Restart crashes a private server if it runs, and returns when it accepts connections again.
func (d *Database) Restart(tb testing.TB) {
	tb.Helper()
	d.Crash(tb)
	require.NoError(tb, d.server.launch())
}

// Reconfigure shuts a private MariaDB server down cleanly, and starts it with more arguments.
func (d *Database) Reconfigure(tb testing.TB, args ...string) {
	tb.Helper()
	d.own(tb).exec(tb, "SHUTDOWN")
	<-d.server.process.exited
	d.server.process.command = append(d.server.process.command, args...)
	d.Restart(tb)
}

// SetReadOnly sets read_only or default_transaction_read_only for the whole of a private server.
// It closes no connection.
func (d *Database) SetReadOnly(tb testing.TB, on bool) {
	tb.Helper()
	d.own(tb).set(tb, map[Engine]string{Postgres: "default_transaction_read_only", MySQL: "read_only"}[d.Engine],
		map[bool]string{true: "on", false: "off"}[on])
}

// set changes a setting of the whole server, also for its next start.
func (s *server) set(tb testing.TB, name, value string) {
	tb.Helper()
	if s.engine == MySQL {
		s.exec(tb, fmt.Sprintf("SET GLOBAL %s = %s", name, value))
		s.process.command = append(s.process.command, "--"+name+"="+value)
		return
	}
	s.exec(tb, fmt.Sprintf("ALTER SYSTEM SET %s = '%s'", name, value), "SELECT pg_reload_conf()")
	s.await(tb, "SELECT current_setting(?) = ?", name, value)
}

func (s *server) exec(tb testing.TB, statements ...string) {
	tb.Helper()
	for _, statement := range statements {
		require.NoError(tb, s.admin.Exec(statement).Error, statement)
	}
}

func (s *server) text(tb testing.TB, query string) (value string) {
	tb.Helper()
	require.NoError(tb, s.admin.Raw(query).Scan(&value).Error, query)
	return value
}

// await returns once a query gives true.
func (s *server) await(tb testing.TB, query string, args ...any) {
	tb.Helper()
	await(tb, fmt.Sprint(query, args), func() (happened bool) {
		require.NoError(tb, s.admin.Raw(query, args...).Scan(&happened).Error, query)
		return happened
	})
}

// await polls, as a server gives no signal when its views change.
func await(tb testing.TB, what string, happened func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(startTimeout); !happened(); time.Sleep(10 * time.Millisecond) {
		require.True(tb, time.Now().Before(deadline), "gave up waiting for %s", what)
	}
}
