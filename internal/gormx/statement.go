package gormx

import "gorm.io/gorm"

// RunScopes runs db's scopes now. Migrator is the one call that runs them and no statement.
func RunScopes(db *gorm.DB) *gorm.DB {
	db.Scopes(func(scoped *gorm.DB) *gorm.DB {
		db = scoped.Scopes()
		return db
	}).Migrator()
	return db
}

// DryRun keeps a running callback from sending its SQL, until undo. db must be the callback's own:
// after a scope that returns a session, Statement.DB is another.
func DryRun(db *gorm.DB) (undo func()) {
	original, config := db.Config, *db.Config
	config.DryRun = true
	db.Config = &config
	return func() { db.Config = original }
}

// Reset returns a handle with a new statement, so that even one derived from it has no conditions.
func Reset(db *gorm.DB) *gorm.DB {
	return db.Session(&gorm.Session{NewDB: true, Initialized: true}).Session(&gorm.Session{})
}
