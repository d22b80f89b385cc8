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

// Reset returns a handle with a new statement, so that even one derived from it has no conditions.
func Reset(db *gorm.DB) *gorm.DB {
	return db.Session(&gorm.Session{NewDB: true, Initialized: true}).Session(&gorm.Session{})
}
