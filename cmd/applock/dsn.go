package main

import (
	"cmp"
	"database/sql/driver"
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm"
)

// target is a parsed DSN.
type target struct {
	connector          driver.Connector
	dialector          func(gorm.ConnPool) gorm.Dialector
	database, password string
}

const hostAndPort = `(?:\[[^\]@]*\]|[^:/?#@,]*)(?::\d*)?`

var (
	urlScheme         = regexp.MustCompile(`^([\w+]+)://`)
	sqlServerKeywords = regexp.MustCompile(`(?i)^odbc:|(^|;)\s*(server|data source|address|addr|network address)\s*=`)
	postgresKeywords  = regexp.MustCompile(`^\w+\s*=`)
	mysqlAddress      = regexp.MustCompile(`(^|@)(tcp[46]?|unix)\(`)
	sqliteFile        = regexp.MustCompile(`(?i)^(sqlite3?:|:memory:|file:[^@]*$)|^(\w:)?[^@=:]*\.(db|sqlite3?)($|\?)`)
	passwordKeyword   = regexp.MustCompile(`(?i)(password|pwd)\s*=`)
	// urlParts are the user with its @, the hosts with their ports, and the rest.
	urlParts = regexp.MustCompile(`^([^/?#]*@)?(` + hostAndPort + `(?:,` + hostAndPort + `)*)([/?#].*)?$`)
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
		return parseSQLite(dsn)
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
	if (scheme == "mysql" || scheme == "mariadb") && mysqlAddress.MatchString(rest) { // as migration tools have it
		return parseMySQL(rest, nil)
	}
	invalid := errors.New("the DSN is not a valid URL; check its port, and percent-encode any of / ? # % and spaces in the password")
	parts := urlParts.FindStringSubmatch(rest)
	if parts == nil {
		return target{}, invalid
	}
	user, hosts, tail := parts[1], parts[2], parts[3]
	u, err := url.Parse("//" + user + "host" + tail) // it would refuse PostgreSQL's lists of hosts and socket paths
	// An @ after the host means that a character of the password has ended the host early.
	if err != nil || strings.Contains(u.Path+u.Fragment+strings.Split(u.RawQuery, "=")[0], "@") {
		return target{}, invalid
	}
	if u.User != nil {
		user = u.User.String() + "@" // not every driver takes a plain @ in the password
	}
	switch scheme {
	case "postgres", "postgresql":
		return parsePostgres("postgres://" + user + hosts + tail)
	case "sqlserver", "mssql":
		return parseSQLServer("sqlserver://" + user + hosts + tail)
	case "mysql", "mariadb":
		return parseMySQL("tcp("+hosts+")"+cmp.Or(u.Path, "/")+"?"+u.RawQuery, u.User)
	default:
		return target{}, errors.New("the DSN's scheme is none of postgres, mysql, sqlserver and sqlite")
	}
}

// checkNoPassword looks at the parts of a DSN that a driver or server may quote in an error. An
// empty value or a wrong separator before the password makes it part of one.
func checkNoPassword(params map[string]string, parts ...string) error {
	for name, value := range params {
		parts = append(parts, name+"="+value)
	}
	if slices.ContainsFunc(parts, passwordKeyword.MatchString) {
		return errors.New("the DSN's password is out of place; look for an empty value or a wrong separator before it, or run applock -h for the forms")
	}
	return nil
}
