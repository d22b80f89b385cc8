package testdb

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// Reconfigure shuts a private MariaDB server down cleanly, and starts it with more arguments.
func (d *Database) Reconfigure(tb testing.TB, args ...string) {
	tb.Helper()
	require.True(tb, d.private, "only a database from NewPrivate may be reconfigured")
	require.NoError(tb, d.server.admin.Exec("SHUTDOWN").Error)
	<-d.server.process.exited
	d.server.process.command = append(d.server.process.command, args...)
	d.Restart(tb)
}
