package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestMigrationsAreTheLibrarysOwn(t *testing.T) {
	for name, script := range map[string]func(dialect string) (string, error){"002_once.sql": onceTable.Script, "003_outbox.sql": outboxTable.Script} {
		for _, engine := range engines {
			want, err := script(string(engine))
			require.NoError(t, err)
			got, err := migrations.ReadFile("migrations/" + string(engine) + "/" + name)
			require.NoError(t, err)
			require.Equal(t, want, string(got), "print %s again with applock ddl", name)
		}
	}
}
