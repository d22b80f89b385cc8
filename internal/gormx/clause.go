package gormx

import (
	"maps"

	"gorm.io/gorm"
	"gorm.io/gorm/callbacks"
	"gorm.io/gorm/clause"
)

// OnWhere has rewrite see, and change, a statement's WHERE as GORM builds it, until undo. Only then
// are all its clauses final: GORM adds keys, soft deletes and field clauses in the callback that
// sends the SQL. With always, rewrite runs even if there is no condition, and gets no Expression.
func OnWhere(stmt *gorm.Statement, always bool, rewrite func(clause.Clause) clause.Clause) (undo func()) {
	restore := OnClause(stmt, "WHERE", rewrite)
	_, present := stmt.Clauses["WHERE"]
	if !present && always {
		stmt.Clauses["WHERE"] = clause.Clause{Name: "WHERE"}
	}
	return func() {
		restore()
		if !present && stmt.Clauses["WHERE"].Expression == nil {
			delete(stmt.Clauses, "WHERE")
		}
	}
}

// OnClause is OnWhere for any clause that the statement has. The dialect still builds the result.
func OnClause(stmt *gorm.Statement, name string, rewrite func(clause.Clause) clause.Clause) (undo func()) {
	db, original := stmt.DB, stmt.Config
	config := *original
	config.ClauseBuilders = make(map[string]clause.ClauseBuilder, len(original.ClauseBuilders)+1)
	maps.Copy(config.ClauseBuilders, original.ClauseBuilders)
	config.ClauseBuilders[name] = func(c clause.Clause, builder clause.Builder) {
		if builder == stmt {
			c = rewrite(c)
		}
		if own := original.ClauseBuilders[name]; own != nil && c.Expression != nil {
			own(c, builder)
		} else {
			c.Build(builder)
		}
	}
	db.Config = &config
	return func() { db.Config = original }
}

// RewriteOnConflict is OnClause for a driver that reads a create's ON CONFLICT itself. It first has
// GORM list the columns of UpdateAll, which GORM would do only in the driver's callback.
func RewriteOnConflict(stmt *gorm.Statement, rewrite func(clause.Clause) clause.Clause) (undo func()) {
	const name = "ON CONFLICT"
	original := stmt.Clauses[name]
	if upsert, ok := original.Expression.(clause.OnConflict); ok && upsert.UpdateAll {
		callbacks.ConvertToCreateValues(stmt)
		upsert, _ = stmt.Clauses[name].Expression.(clause.OnConflict)
		upsert.UpdateAll = false
		stmt.AddClause(upsert)
	}
	stmt.Clauses[name] = rewrite(stmt.Clauses[name])
	return func() { stmt.Clauses[name] = original }
}

// LacksConditions reports whether GORM will refuse a write, once it is built, with ErrMissingWhereClause.
func LacksConditions(stmt *gorm.Statement) bool {
	c, present := stmt.Clauses["WHERE"]
	if _, softDelete := stmt.Clauses["soft_delete_enabled"]; softDelete {
		where, _ := c.Expression.(clause.Where)
		present = len(where.Exprs) > 1
	}
	return !present && !stmt.AllowGlobalUpdate
}
