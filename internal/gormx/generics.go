package gormx

import (
	"maps"
	"runtime"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// gorm.G starts each statement afresh. Of its handle it keeps only the pool and the Config, so a
// value that must outlast that travels as an entry in a copy of the Config's plugins.

const carriedKey = "applock:carried"

type carried[T any] struct {
	value   T
	plugins map[string]gorm.Plugin
}

func (carried[T]) Name() string              { return carriedKey }
func (carried[T]) Initialize(*gorm.DB) error { return nil }

// Carry has db, and the handles made from it, keep value until [TakeCarried].
func Carry[T any](db *gorm.DB, value T) {
	config := *db.Config
	config.Plugins = maps.Clone(db.Plugins)
	if config.Plugins != nil {
		config.Plugins[carriedKey] = carried[T]{value: value, plugins: db.Plugins}
		db.Config = &config
	}
}

// TakeCarried returns the value that db carries, if any, and removes it from db.
func TakeCarried[T any](db *gorm.DB) T {
	c, present := db.Plugins[carriedKey].(carried[T])
	if present {
		config := *db.Config
		config.Plugins, db.Config = c.plugins, &config
	}
	return c.value
}

// StartedByGenerics reports whether the statement of the running callback comes from gorm.G.
// Only the stack tells that from a session with NewDB.
func StartedByGenerics() bool {
	return calledFrom(func(frame runtime.Frame) bool { return strings.HasSuffix(frame.File, "/generics.go") })
}

// Subqueries returns the statements that are arguments of a statement's conditions. The write of a
// clause.Association is made from gorm.G's bare handle, and has the caller's chain only as one of them.
func Subqueries(stmt *gorm.Statement) (found []*gorm.Statement) {
	where, _ := stmt.Clauses["WHERE"].Expression.(clause.Where)
	for _, condition := range where.Exprs {
		text, _ := condition.(clause.Expr)
		for _, argument := range text.Vars {
			if query, ok := argument.(*gorm.DB); ok && query != nil {
				found = append(found, query.Statement)
			}
		}
	}
	return found
}
