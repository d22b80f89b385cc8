// Package demo is the examples' scaffolding. Nothing here needs copying.
package demo

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/glebarez/sqlite"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/driver/sqlserver"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/schema"
)

// Open picks the driver by the form of dsn, and takes a plain path for a SQLite file. Table
// names start with applock_demo_, so that an example touches nothing else in the database.
func Open(dsn string) (*gorm.DB, error) {
	var dialector gorm.Dialector
	switch scheme, _, isURL := strings.Cut(dsn, "://"); {
	case scheme == "postgres" || scheme == "postgresql":
		dialector = postgres.Open(dsn)
	case scheme == "sqlserver":
		dialector = sqlserver.Open(dsn)
	case strings.Contains(dsn, "@tcp(") || strings.Contains(dsn, "@unix("):
		dialector = mysql.Open(dsn)
	case isURL || strings.Contains(dsn, "="):
		return nil, fmt.Errorf("the DSN must be %s", dsnForms)
	default:
		dialector = sqlite.Open(dsn + "?_pragma=busy_timeout(30000)&_pragma=journal_mode(wal)&_pragma=synchronous(normal)")
	}
	return gorm.Open(dialector, &gorm.Config{Logger: logger.Discard, NamingStrategy: schema.NamingStrategy{TablePrefix: "applock_demo_"}})
}

const dsnForms = "postgres://..., sqlserver://..., user:password@tcp(host)/database?parseTime=true, or the path of a SQLite file"

// Main runs an example on the database of the -dsn flag, by default a temporary SQLite
// file, and exits non-zero if it fails.
func Main(run func(dsn string) error) {
	dsn := flag.String("dsn", "", dsnForms+" (default a temporary one)")
	flag.Parse()
	if err := withDefault(*dsn, run); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func withDefault(dsn string, run func(dsn string) error) error {
	if dsn != "" {
		return run(dsn)
	}
	dir, err := os.MkdirTemp("", "applock-demo-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	return run(filepath.Join(dir, "demo.db"))
}

// Reset leaves the models' tables empty.
func Reset(db *gorm.DB, models ...any) error {
	if err := db.Migrator().DropTable(models...); err != nil {
		return err
	}
	return db.Migrator().CreateTable(models...)
}
