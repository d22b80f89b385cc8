package testdb

import (
	"crypto/rand"
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/require"
)

// AsUser returns the same database for a new user who has only the given grants, each written
// as in "SELECT, UPDATE ON orders". It skips the test on SQLite.
func (d *Database) AsUser(tb testing.TB, grants ...string) *Database {
	tb.Helper()
	if d.Engine == SQLite {
		tb.Skip("SQLite has no users")
	}
	name, password := "applock_"+strings.ToLower(rand.Text()[:12]), "a1-"+rand.Text()
	statements := map[Engine]struct{ create, drop string }{
		Postgres:  {"CREATE USER {name} PASSWORD '{password}'", "DROP OWNED BY {name}; DROP USER {name}"},
		MySQL:     {"CREATE USER {name} IDENTIFIED BY '{password}'", "DROP USER {name}"},
		SQLServer: {"CREATE LOGIN {name} WITH PASSWORD = '{password}'; CREATE USER {name} FOR LOGIN {name}", "DROP USER {name}; DROP LOGIN {name}"},
	}[d.Engine]
	admin, fill := d.Open(tb), strings.NewReplacer("{name}", name, "{password}", password)
	for statement := range strings.SplitSeq(fill.Replace(statements.create), "; ") {
		require.NoError(tb, admin.Exec(statement).Error)
	}
	tb.Cleanup(func() {
		for statement := range strings.SplitSeq(fill.Replace(statements.drop), "; ") {
			if err := admin.Exec(statement).Error; err != nil {
				tb.Logf("%s: %v", statement, err)
			}
		}
	})
	for _, grant := range grants {
		require.NoError(tb, admin.Exec(fmt.Sprintf("GRANT %s TO %s", grant, name)).Error)
	}

	limited := *d
	if d.Engine == MySQL {
		config, err := mysql.ParseDSN(d.DSN)
		require.NoError(tb, err)
		config.User, config.Passwd = name, password
		limited.DSN = config.FormatDSN()
	} else {
		u, err := parseURL(d.DSN)
		require.NoError(tb, err)
		u.User = url.UserPassword(name, password)
		limited.DSN = u.String()
	}
	return &limited
}
