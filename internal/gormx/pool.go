// Package gormx holds the workarounds for GORM, dbresolver and database/sql, each once, with
// its reason.
package gormx

import (
	"database/sql"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/lock"
)

// CheckOpen refuses a handle that did not come from gorm.Open, on which GORM would panic.
func CheckOpen(db *gorm.DB) error {
	if db == nil || db.Config == nil || db.Dialector == nil || db.Statement == nil {
		return fmt.Errorf("%w: the *gorm.DB is not open", lock.ErrInvalid)
	}
	return nil
}

// Wrapper is one of the plugin's own wrappers around a pool or transaction.
type Wrapper interface{ Wrapped() gorm.ConnPool }

// Unwrap strips the wrappers of PrepareStmt, which stack, and the plugin's own. It also returns
// the statement cache, if there is one.
func Unwrap(pool gorm.ConnPool) (_ gorm.ConnPool, cache *gorm.PreparedStmtDB) {
	for {
		switch wrapper := pool.(type) {
		case *gorm.PreparedStmtDB:
			pool, cache = wrapper.ConnPool, wrapper
		case *gorm.PreparedStmtTX:
			pool, cache = wrapper.Tx, wrapper.PreparedStmtDB
		case Wrapper:
			pool = wrapper.Wrapped()
		default:
			return pool, cache
		}
	}
}

// WithCache has tx use a statement cache, which may be nil.
func WithCache(tx gorm.Tx, cache *gorm.PreparedStmtDB) gorm.ConnPool {
	if cache == nil {
		return tx
	}
	return &gorm.PreparedStmtTX{Tx: tx, PreparedStmtDB: cache}
}

// WrapDB applies wrap to a *sql.DB, also inside PrepareStmt's wrapper, and leaves all else alone.
func WrapDB(pool gorm.ConnPool, wrap func(*sql.DB) gorm.ConnPool) gorm.ConnPool {
	switch p := pool.(type) {
	case *sql.DB:
		return wrap(p)
	case *gorm.PreparedStmtDB:
		if db, ok := p.ConnPool.(*sql.DB); ok {
			if wrapped := wrap(db); wrapped != db {
				return &gorm.PreparedStmtDB{ConnPool: wrapped, Mux: p.Mux, Stmts: p.Stmts}
			}
		}
	}
	return pool
}

// SQLDB returns the *sql.DB behind an unwrapped pool, or nil if another plugin hides it.
func SQLDB(config *gorm.Config, pool gorm.ConnPool) (db *sql.DB) {
	switch pool := pool.(type) {
	case *sql.DB:
		db = pool
	case *sql.Conn: // it does not tell, so assume the default pool
		db, _ = (&gorm.DB{Config: config}).DB()
	default:
		db, _ = (&gorm.DB{Config: config, Statement: &gorm.Statement{ConnPool: pool}}).DB()
	}
	return db
}

// InTransaction reports whether db's statements run in a transaction.
func InTransaction(db *gorm.DB) bool {
	_, open := db.Statement.ConnPool.(gorm.TxCommitter)
	return open
}
