package testdb

import (
	"context"
	"database/sql"
	"database/sql/driver"

	"github.com/glebarez/sqlite"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/driver/sqlserver"
	"gorm.io/gorm"
)

// WrappedDialector opens dsn on an engine, through a wrapper around the driver's connector.
func WrappedDialector(e Engine, dsn string, wrap func(driver.Connector) driver.Connector) gorm.Dialector {
	named, err := sql.Open(map[Engine]string{SQLite: sqlite.DriverName, Postgres: "pgx", MySQL: "mysql", SQLServer: "sqlserver"}[e], dsn)
	if err != nil {
		return Dialector(e, dsn) // which fails likewise, in gorm.Open
	}
	_ = named.Close()
	pool := sql.OpenDB(wrap(dsnConnector{named.Driver(), dsn}))
	return map[Engine]gorm.Dialector{
		SQLite:    &sqlite.Dialector{Conn: pool},
		Postgres:  postgres.New(postgres.Config{Conn: pool}),
		MySQL:     mysql.New(mysql.Config{DSN: dsn, Conn: pool}),
		SQLServer: sqlserver.New(sqlserver.Config{Conn: pool}),
	}[e]
}

// dsnConnector serves every driver, also one that has no connector of its own.
type dsnConnector struct {
	driver driver.Driver
	dsn    string
}

func (c dsnConnector) Driver() driver.Driver { return c.driver }

func (c dsnConnector) Connect(ctx context.Context) (driver.Conn, error) {
	if opener, ok := c.driver.(driver.DriverContext); ok {
		own, err := opener.OpenConnector(c.dsn)
		if err != nil {
			return nil, err
		}
		return own.Connect(ctx)
	}
	return c.driver.Open(c.dsn)
}
