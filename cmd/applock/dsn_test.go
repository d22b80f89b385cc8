package main

import (
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

func TestEveryFormOfDSNReachesTheSameLock(t *testing.T) {
	onEachServer(t, func(o operator) {
		o.hold("a")
		for _, dsn := range append(otherForms(o), " "+o.DSN+"\r\n", `"`+o.DSN+`"`) {
			r := withoutDatabase(o.T).applock("--dsn", dsn, "run", "a", "-timeout", "0", "--", binary, "-h")
			assert.Equal(o, exitBusy, r.code, "%s: %s", dsn, r.stderr)
		}
	})
}

func otherForms(o operator) []string {
	if o.Engine == testdb.MySQL {
		c, err := mysql.ParseDSN(o.DSN)
		require.NoError(o, err)
		u := url.URL{Scheme: "mysql", User: url.UserPassword(c.User, c.Passwd), Host: c.Addr, Path: c.DBName}
		return []string{u.String(), strings.Replace(u.String(), "mysql", "MariaDB", 1) + "?parseTime=true", "mysql://" + o.DSN}
	}
	u, err := url.Parse(o.DSN)
	require.NoError(o, err)
	password, _ := u.User.Password()
	if o.Engine == testdb.Postgres {
		return []string{strings.Replace(o.DSN, u.Scheme, "POSTGRESQL", 1),
			fmt.Sprintf("host=%s port=%s user=%s password='%s' dbname=%s TimeZone=Asia/Tokyo pool_max_conns=4", u.Hostname(), u.Port(), u.User.Username(), password, u.Path[1:])}
	}
	rest := fmt.Sprintf("User Id=%s;Password=%s;Database=%s;Encrypt=%s", u.User.Username(), password, u.Query().Get("database"), u.Query().Get("encrypt"))
	return []string{fmt.Sprintf("Server=tcp:%s,%s;%s;", u.Hostname(), u.Port(), rest), fmt.Sprintf("odbc:server=%s;port=%s;%s", u.Hostname(), u.Port(), rest)}
}
