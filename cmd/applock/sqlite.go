package main

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"net/url"
	"os"
	"regexp"
	"strings"

	"github.com/glebarez/sqlite"
	"gorm.io/gorm"
)

var sqliteScheme = regexp.MustCompile(`(?i)^(sqlite3?:(//)?)?(file:(//)?)?`)

// parseSQLite leaves out the DSN's parameters, as each driver has its own.
func parseSQLite(dsn string) (target, error) {
	scheme := sqliteScheme.FindString(dsn)
	path, _, _ := strings.Cut(dsn[len(scheme):], "?")
	if decoded, err := url.PathUnescape(path); err == nil && scheme != "" {
		path = decoded
	}
	// The driver would create a file, whose locks exclude nobody.
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return target{}, errors.New("the DSN is for SQLite, but names no file that exists")
	}
	unused, err := sql.Open(sqlite.DriverName, "")
	if err != nil {
		return target{}, err
	}
	uri := "file:" + (&url.URL{Path: path}).EscapedPath() + "?_pragma=busy_timeout(10000)"
	return target{connector: sqliteConnector{unused.Driver(), uri}, dialector: func(pool gorm.ConnPool) gorm.Dialector {
		return &sqlite.Dialector{Conn: pool}
	}}, unused.Close()
}

// sqliteConnector stands in for the one that the driver lacks.
type sqliteConnector struct {
	driver driver.Driver
	uri    string
}

func (c sqliteConnector) Connect(context.Context) (driver.Conn, error) { return c.driver.Open(c.uri) }

func (c sqliteConnector) Driver() driver.Driver { return c.driver }
