package gormx

import (
	"context"
	"database/sql"

	"gorm.io/gorm"
)

// OnSource returns a copy of db, with its conditions, that is routed as a write would be.
// dbresolver leaves a transaction on the default pool, or even on a replica.
func OnSource(db *gorm.DB) *gorm.DB {
	// Scopes drops the conditions that db would not pass on, as those of a hook's handle. It
	// copies the statement, except that of a chain; a Context copies that.
	session := gorm.Session{}
	instance := db.Scopes()
	if instance == db {
		session.Context = db.Statement.Context
	}
	db = instance.Session(&session)
	if resolve := db.Callback().Create().Get("gorm:db_resolver"); resolve != nil {
		if _, pinned := db.Statement.ConnPool.(*sql.Conn); !pinned {
			resolve(db)
		}
	}
	return db
}

// RunScopes runs db's scopes now. Migrator is the one call that runs them and no statement.
func RunScopes(db *gorm.DB) *gorm.DB {
	db.Scopes(func(scoped *gorm.DB) *gorm.DB {
		db = scoped.Scopes()
		return db
	}).Migrator()
	return db
}

// Reset returns a handle with a new statement, so that even one derived from it has no conditions.
func Reset(db *gorm.DB) *gorm.DB {
	return db.Session(&gorm.Session{NewDB: true, Initialized: true}).Session(&gorm.Session{})
}

// FailRow has a refused Row call return db's error from Scan. GORM would return a nil Row, and
// database/sql makes a failed one only from a context's error.
func FailRow(db *gorm.DB) {
	if many, called := db.Get("rows"); called && many == false && db.Error != nil {
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		pool, _ := Unwrap(db.Statement.ConnPool)
		if _, pinned := pool.(*sql.Conn); pinned { // it would pass the context on to the driver
			pool, _ = Unwrap(db.ConnPool)
		}
		db.Statement.Dest = pool.QueryRowContext(failedContext{ended, db.Error}, "")
	}
}

type failedContext struct {
	context.Context
	err error
}

func (c failedContext) Err() error { return c.err }
