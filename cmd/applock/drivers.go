package main

import (
	"cmp"
	"errors"
	"io"
	"log"
	"net/url"
	"strings"
	"unicode"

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

func parsePostgres(dsn string) (target, error) {
	invalid := errors.New("the DSN is not valid for PostgreSQL; check its port, sslmode and certificate files, and put a value with spaces in single quotes")
	config, err := pgx.ParseConfig(dsn)
	if err != nil {
		return target{}, invalid
	}
	parts := []string{config.Host, config.User, config.Database}
	for _, other := range config.Fallbacks {
		parts = append(parts, other.Host)
	}
	if err := checkNoPassword(config.RuntimeParams, parts...); err != nil {
		return target{}, err
	}
	config.DefaultQueryExecMode = pgx.QueryExecModeExec // PgBouncer may not keep prepared statements
	config.RuntimeParams["application_name"] = cmp.Or(config.RuntimeParams["application_name"], "applock")
	for name := range config.RuntimeParams {
		if strings.ContainsFunc(name, unicode.IsSpace) { // older drivers take the end of such a password for a name
			return target{}, invalid
		}
		// The server would refuse pgxpool's settings, and the timeout would cut a wait short.
		if strings.HasPrefix(name, "pool_") || name == "statement_timeout" {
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
	switch err := checkNoPassword(nil, config.Host, config.Instance, config.User, config.Database); {
	case err != nil:
		return target{}, err
	case config.Database == "":
		return target{}, errNoDatabase
	case config.Parameters["fedauth"] != "":
		return target{}, errors.New("the DSN has fedauth, but applock cannot log in with Microsoft Entra ID; give a SQL user and password")
	}
	config.ConnTimeout = 0 // it would cut a wait short
	return target{mssql.NewConnectorConfig(config), func(pool gorm.ConnPool) gorm.Dialector {
		return sqlserver.New(sqlserver.Config{Conn: pool})
	}, config.Database, config.Password}, nil
}

var errNoDatabase = errors.New("the DSN names no database, and each database has its own locks")

// mysqlSSLModes has the driver's tls setting for each ssl-mode, which the URLs of hosted servers use.
var mysqlSSLModes = map[string]string{"DISABLED": "false", "PREFERRED": "preferred", "REQUIRED": "skip-verify", "VERIFY_CA": "true", "VERIFY_IDENTITY": "true"}

// parseMySQL takes the driver's own form and, if it came from a URL, the user.
func parseMySQL(dsn string, user *url.Userinfo) (target, error) {
	_ = mysqldriver.SetLogger(log.New(io.Discard, "", 0)) // it repeats the errors that it returns
	invalid := errors.New("the DSN is not valid for MySQL; write user:password@tcp(host:3306)/db, and check its parameters")
	config, err := mysqldriver.ParseDSN(dsn)
	if err != nil {
		return target{}, invalid
	}
	if err := checkNoPassword(config.Params, config.Net, config.Addr, config.User, config.DBName); err != nil {
		return target{}, err
	}
	if config.DBName == "" {
		return target{}, errNoDatabase
	}
	config.ReadTimeout = 0 // it would cut a wait short
	if tls, known := mysqlSSLModes[strings.ToUpper(config.Params["ssl-mode"])]; known {
		config.TLSConfig = cmp.Or(config.TLSConfig, tls)
		delete(config.Params, "ssl-mode")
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
