package main

import (
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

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

// These DSNs are only parsed.
func TestDSNsAsPeopleWriteThem(t *testing.T) {
	for dsn, password := range map[string]string{
		"postgres://me:p@ss@db.invalid/billing":                                      "p@ss",
		"postgres://me:p%2Fss@[::1]:5/billing?application_name=a@b":                  "p/ss",
		"postgres://me:pass@one.invalid:5,two.invalid:6/billing":                     "pass",
		"postgres:///billing?host=/no/socket&user=me@corp&password=pass":             "pass",
		"user=me password='my password=1' dbname=billing host=prod.db":               "my password=1",
		"sqlserver://me:p@ss@db.invalid/instance?database=billing":                   "p@ss",
		"Data Source=db.invalid,5;Initial Catalog=billing;User ID=me;Password=p/a@s": "p/a@s",
		"User ID=me;Password=pass;Database=billing;Server=prod.db":                   "pass",
		"odbc:server=db.invalid;user id=me;password={p;ss};database=billing":         "p;ss",
		"file:p/a@s:s@tcp(db.invalid)/billing?charset=utf8mb4&loc=Asia%2FTokyo":      "p/a@s:s",
		"sqlite_import:pass@unix(/no/socket)/billing":                                "pass",
		"mysql://me:pass@unix(/no/socket)/billing":                                   "pass",
		"mysql://me:p%40ss@[::1]:5/billing":                                          "p@ss",
	} {
		parsed, err := parseDSN(dsn)
		assert.NoError(t, err, dsn)
		assert.Equal(t, []string{"billing", password}, []string{parsed.database, parsed.password}, dsn)
	}
}

// A driver or server would quote the password of each. They are only parsed.
func TestMisplacedPasswordIsRefused(t *testing.T) {
	for _, dsn := range []string{
		"host=db.invalid user= password=s3cret",
		"host=db.invalid password=my s3cret dbname=billing",
		"host=db.invalid,password=s3cret",
		"host=db.invalid TimeZone= password=s3cret",
		"Host=db.invalid;Username=me;Password=s3cret;Database=billing",
		"postgres://db.invalid/billing&password=s3cret",
		"postgres://me:s3cret/billing",
		"server=db.invalid;user id=me password=s3cret;database=billing",
		"mysql://me@db.invalid/billing?password=s3cret",
		"mysql://me:s3cret?a=b@db.invalid/billing",
	} {
		_, err := parseDSN(dsn)
		if assert.Error(t, err, dsn) {
			assert.NotContains(t, err.Error(), "s3cret")
		}
	}
}

func TestMySQLURLHeedsSSLMode(t *testing.T) {
	t.Parallel()
	o := operator{t, testdb.New(t, testdb.MySQL)}
	withMode := func(mode string) result { return o.applock("ls", "a", "-dsn", otherForms(o)[0]+"?ssl-mode="+mode) }
	assert.Zero(t, withMode("PREFERRED").code)
	assert.Regexp(t, "TLS|tls", withMode("VERIFY_IDENTITY").stderr) // no test server has a trusted certificate
}

func TestRunWaitsLongerThanTheDSNsLimitOnStatements(t *testing.T) {
	onEachServer(t, func(o operator) {
		o.hold("a")
		o.Database = &testdb.Database{DSN: o.DSN + map[testdb.Engine]string{
			testdb.Postgres: "&statement_timeout=50", testdb.MySQL: "&readTimeout=1s", testdb.SQLServer: "&connection+timeout=1"}[o.Engine]}
		began := time.Now()
		r := o.applock("run", "a", "-timeout", "2s", "--", binary)
		assert.Equal(o, exitBusy, r.code, r.stderr)
		assert.GreaterOrEqual(o, time.Since(began), 2*time.Second)
	})
}
