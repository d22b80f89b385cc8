package main

import (
	"cmp"
	"database/sql/driver"
	"errors"
	"io"
	"log"
	"net/url"
	"regexp"
	"strings"

	mysqldriver "github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	mssql "github.com/microsoft/go-mssqldb"
	"github.com/microsoft/go-mssqldb/msdsn"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/driver/sqlserver"
	"gorm.io/gorm"
)

// target is a parsed DSN.
type target struct {
	connector          driver.Connector
	dialector          func(gorm.ConnPool) gorm.Dialector
	database, password string
}

var (
	urlScheme         = regexp.MustCompile(`^([\w+]+)://`)
	sqlServerKeywords = regexp.MustCompile(`(?i)^odbc:|(^|;)\s*(server|data source|address|addr|network address)\s*=`)
	postgresKeywords  = regexp.MustCompile(`^\w+\s*=`)
	sqliteFile        = regexp.MustCompile(`(?i)^(file:|sqlite|:memory:)|^[^@]*\.(db|sqlite3?)($|\?)`)
)

// parseDSN tells the server from the DSN's form. Its errors quote neither the DSN nor a driver's
// complaint about it, as a part that is out of place may be the password.
func parseDSN(dsn string) (target, error) {
	dsn = strings.TrimSpace(dsn)
	if len(dsn) > 1 && strings.ContainsAny(dsn[:1], `"'`) && dsn[0] == dsn[len(dsn)-1] { // as an env file leaves it
		dsn = dsn[1 : len(dsn)-1]
	}
	switch {
	case dsn == "":
		return target{}, errors.New("no database: set APPLOCK_DSN or -dsn; run applock -h for the forms")
	case strings.HasPrefix(strings.ToLower(dsn), "jdbc:"):
		return target{}, errors.New("the DSN is a JDBC URL; run applock -h for the forms that Go's drivers take")
	case sqliteFile.MatchString(dsn):
		return target{}, errors.New("the DSN is for SQLite, which has no sessions to list, end or lock with")
	case urlScheme.MatchString(dsn):
		return parseURL(dsn)
	case sqlServerKeywords.MatchString(dsn):
		return parseSQLServer(dsn)
	case postgresKeywords.MatchString(dsn):
		return parsePostgres(dsn)
	case strings.Contains(dsn, "/"):
		return parseMySQL(dsn, nil)
	default:
		return target{}, errors.New("the DSN has no known form; run applock -h for the forms")
	}
}

func parseURL(dsn string) (target, error) {
	scheme, rest, _ := strings.Cut(dsn, "://")
	scheme = strings.ToLower(scheme)
	if scheme == "mysql" && strings.Contains(rest, "tcp(") { // as migration tools have it
		return parseMySQL(rest, nil)
	}
	// An @ after the host means that a character of the password has ended the host early.
	u, err := url.Parse(dsn)
	if err != nil || strings.Contains(u.Path+u.Fragment, "@") || u.User == nil && strings.Contains(strings.Split(u.RawQuery, "=")[0], "@") {
		return target{}, errors.New("the DSN is not a valid URL; check its port, and percent-encode any of / ? # % and spaces in the password")
	}
	switch scheme {
	case "postgres", "postgresql":
		return parsePostgres("postgres://" + rest)
	case "sqlserver", "mssql":
		return parseSQLServer("sqlserver://" + rest)
	case "mysql", "mariadb":
		return parseMySQL("tcp("+u.Host+")"+cmp.Or(u.Path, "/")+"?"+u.RawQuery, u.User)
	default:
		return target{}, errors.New("the DSN's scheme is none of postgres, mysql and sqlserver")
	}
}

func parsePostgres(dsn string) (target, error) {
	config, err := pgx.ParseConfig(dsn)
	if err != nil {
		return target{}, errors.New("the DSN is not valid for PostgreSQL; check its port, sslmode, certificate files and quotes")
	}
	config.DefaultQueryExecMode = pgx.QueryExecModeExec // PgBouncer may not keep prepared statements
	config.RuntimeParams["application_name"] = cmp.Or(config.RuntimeParams["application_name"], "applock")
	for name := range config.RuntimeParams {
		if strings.HasPrefix(name, "pool_") { // pgxpool's, which the server would refuse
			delete(config.RuntimeParams, name)
		}
	}
	return target{stdlib.GetConnector(*config), func(pool gorm.ConnPool) gorm.Dialector {
		return postgres.New(postgres.Config{Conn: pool})
	}, config.Database, config.Password}, nil
}

func parseSQLServer(dsn string) (target, error) {
	config, err := msdsn.Parse(dsn)
	if err != nil {
		return target{}, errors.New("the DSN is not valid for SQL Server; check its port, encrypt, timeouts and certificate file")
	}
	if config.Database == "" {
		return target{}, errNoDatabase
	}
	return target{mssql.NewConnectorConfig(config), func(pool gorm.ConnPool) gorm.Dialector {
		return sqlserver.New(sqlserver.Config{Conn: pool})
	}, config.Database, config.Password}, nil
}

var errNoDatabase = errors.New("the DSN names no database, and each database has its own locks")

// parseMySQL takes the driver's own form and, if it came from a URL, the user.
func parseMySQL(dsn string, user *url.Userinfo) (target, error) {
	_ = mysqldriver.SetLogger(log.New(io.Discard, "", 0)) // it repeats the errors that it returns
	invalid := errors.New("the DSN is not valid for MySQL; write user:password@tcp(host:3306)/db, and check its parameters")
	config, err := mysqldriver.ParseDSN(dsn)
	if err != nil {
		return target{}, invalid
	}
	if config.DBName == "" {
		return target{}, errNoDatabase
	}
	if user != nil {
		config.User = user.Username()
		config.Passwd, _ = user.Password()
	}
	connector, err := mysqldriver.NewConnector(config)
	if err != nil {
		return target{}, invalid
	}
	return target{connector, func(pool gorm.ConnPool) gorm.Dialector {
		return mysql.New(mysql.Config{Conn: pool, SkipInitializeWithVersion: true})
	}, config.DBName, config.Passwd}, nil
}
