package testdb

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyADatabaseThatCanBeEmptiedIsUsedAgain(t *testing.T) {
	t.Parallel()
	s := privateServer(t, Postgres, string(Postgres))
	if !s.copiesFiles {
		t.Skip("this needs PostgreSQL 15")
	}
	for change, kept := range map[string]bool{
		"CREATE SCHEMA other; CREATE TABLE other.items (n serial)":                                  true,
		"CREATE FUNCTION one() RETURNS int RETURN 1; BEGIN; LOCK items":                             true,
		"REVOKE EXECUTE ON FUNCTION pg_advisory_lock(bigint) FROM PUBLIC":                           false,
		"REVOKE SELECT ON pg_locks FROM PUBLIC":                                                     false,
		"DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET jit = off', current_database()); END $$": false,
	} {
		d := s.newDatabase(t)
		conn := session(t, d)
		mustExec(t, conn, "CREATE TABLE items (n int)")
		mustExec(t, conn, change)
		d.drop(t)
		require.Equal(t, kept, len(s.spares) == 1, change)
	}
}
