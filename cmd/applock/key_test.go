package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestKeyNeedsNoDatabase(t *testing.T) {
	r := withoutDatabase(t).applock("key", "invoice:481", "-database", "billing")
	for _, want := range []string{"SQL Server: invoice:481\n", "PostgreSQL: -434184930257367911\n", "MariaDB: d06d73739ced6367"} {
		assert.Contains(t, r.stdout, want)
	}
}

func TestKeysSQLTakesTheSameLock(t *testing.T) {
	onEachServer(t, func(o operator) {
		pool, err := o.Open(o).DB()
		require.NoError(o, err)
		conn, err := pool.Conn(o.Context())
		require.NoError(o, err)
		defer func() { _ = conn.Close() }()
		names := []string{"invoice:481", `it's \ é`, strings.Repeat("long", 100)}
		if !o.Babelfish { // it does not read binary as UTF-16
			names = append(names, "two\nlines")
		}
		for _, name := range names {
			sections := strings.Split(o.applock("key", name).stdout, "\n\n")
			take, release, _ := strings.Cut(sections[map[testdb.Engine]int{testdb.SQLServer: 0, testdb.Postgres: 1, testdb.MySQL: 2}[o.Engine]], "-- To release it:")
			_, err := conn.ExecContext(o.Context(), take)
			require.NoError(o, err)
			assert.ErrorIs(o, o.try(name), applock.ErrTimeout)
			_, err = conn.ExecContext(o.Context(), release)
			require.NoError(o, err)
			assert.NoError(o, o.try(name))
		}
	})
}
