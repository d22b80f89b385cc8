package testdb

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// Bounced returns the same PostgreSQL database behind PgBouncer in transaction mode.
func (d *Database) Bounced(tb testing.TB) *Database {
	tb.Helper()
	if d.Engine != Postgres {
		tb.Skip("PgBouncer serves only PostgreSQL")
	}
	u, err := parseURL(d.DSN)
	require.NoError(tb, err)
	p, err := newProcess()
	require.NoError(tb, err)
	tb.Cleanup(p.remove)

	target := fmt.Sprintf("host=%s port=%s user=%s", u.Hostname(), cmp.Or(u.Port(), "5432"), u.User.Username())
	if password, ok := u.User.Password(); ok {
		target += " password=" + password
	}
	config := fmt.Sprintf("[databases]\n%s = %s\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = %s\nunix_socket_dir =\n"+
		"auth_type = any\npool_mode = transaction\ndefault_pool_size = 60\nmax_client_conn = 400\nadmin_users = %s\n", d.name, target, p.port, u.User.Username())
	require.NoError(tb, os.WriteFile(p.path("pgbouncer.ini"), []byte(config), 0o644))
	p.command = []string{"pgbouncer", p.path("pgbouncer.ini")}
	address := p.address()
	need(tb, "pgbouncer", p.start(func() error {
		conn, err := net.Dial("tcp", address)
		if err == nil {
			_ = conn.Close()
		}
		return err
	}))

	bounced := d.via(tb, address)
	u, err = parseURL(bounced.DSN)
	require.NoError(tb, err)
	u.RawQuery = "sslmode=disable&default_query_exec_mode=simple_protocol"
	bounced.DSN = u.String()
	return bounced
}
