// Package dialect chooses the engine for a GORM dialect. No other package of the plugin knows them all.
package dialect

import (
	"database/sql"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/mysql"
	"github.com/gorm-applock/applock/internal/engine/postgres"
	"github.com/gorm-applock/applock/internal/engine/sqlite"
	"github.com/gorm-applock/applock/internal/engine/sqlserver"
	"github.com/gorm-applock/applock/internal/engine/table"
	"github.com/gorm-applock/applock/internal/lock"
)

// Replacer is a GORM plugin that takes the place of the dialect's engine, under the name ReplacerName.
type Replacer interface {
	Replace(engine.Engine) engine.Engine
}

// ReplacerName is a Replacer's name among db's plugins.
const ReplacerName = "applock:engine"

// New returns an engine for one pool of db.
func New(db *gorm.DB) (engine.Engine, error) {
	e, err := named(db.Name())
	if replacer, ok := db.Plugins[ReplacerName].(Replacer); ok && err == nil {
		return replacer.Replace(e), nil
	}
	return e, err
}

// Table is a plugin's choice of lock table.
type Table = table.Config

// WithTable is New for a plugin that may have a lock table. A Replacer takes the table's place too.
func WithTable(db *gorm.DB, pool *sql.DB, config Table) (engine.Engine, error) {
	e, err := New(db)
	if err != nil || config.Name == "" || db.Plugins[ReplacerName] != nil {
		return e, err
	}
	return table.New(e, db.Dialector, pool, config)
}

func named(name string) (engine.Engine, error) {
	switch name {
	case "sqlserver":
		return sqlserver.Engine{}, nil
	case "postgres":
		return &postgres.Engine{}, nil
	case "mysql":
		return &mysql.Engine{}, nil
	case "sqlite":
		return sqlite.Engine{}, nil
	default:
		return nil, fmt.Errorf("%w: dialect %q; the engines are sqlserver, postgres, mysql and sqlite", lock.ErrUnsupported, name)
	}
}

// MayRollBack reports whether err is one with which a server whose locks outlive a transaction may
// roll that back.
func MayRollBack(err error) bool { return new(mysql.Engine).Classify(err) != engine.Other }

// ByHand spells key for each server. MySQL's key depends on the database, and is empty without one.
func ByHand(key lock.Key, database string) []engine.ByHand {
	return []engine.ByHand{sqlserver.ByHand(key), postgres.ByHand(key), mysql.ByHand(key, database)}
}
