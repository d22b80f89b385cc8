package applock

import (
	"errors"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/write"
)

// Scope is what [Lock] returns. Pass it to db.Scopes, db.Clauses or gorm.G[T](db, ...).
//
// Do not write gorm.G[T](db.Scopes(...)): GORM drops those scopes, so the statement takes no lock
// and gives no error. The analyzer applockvet reports it.
type Scope func(*gorm.DB) *gorm.DB

// Lock returns a scope that locks resource before one statement and its hooks. The lock lasts until
// the outermost commit or rollback. All the Locks and model names of a statement form one sorted
// request.
//
// A write or Exec gets a transaction if it has none, even with SkipDefaultTransaction. A read or
// FirstOrCreate without one returns [ErrNoTransaction].
//
// A write also takes a Lock in the Clauses of a subquery in its Where. DryRun locks nothing.
func Lock(resource string, opts ...Option) Scope {
	opts = slices.Clone(opts)
	scope := write.Scope(func(base acquire.Options, route acquire.Route) (acquire.Request, error) {
		c := config{Options: base}
		r, err := c.request([]string{resource}, opts, callKind{})
		if err == nil {
			warnIgnored(route, r, c.given)
		}
		return r, err
	})
	return func(db *gorm.DB) *gorm.DB {
		db = db.Scopes() // the handle whose statement this is
		if _, err := pluginOf(db); err != nil && db.Error == nil {
			_ = db.AddError(err)
		}
		scope.AddTo(db.Statement)
		return db
	}
}

// ModifyStatement adds the lock to stmt. It implements gorm.StatementModifier, for db.Clauses and
// gorm.G.
func (s Scope) ModifyStatement(stmt *gorm.Statement) {
	db := s(&gorm.DB{Config: stmt.Config, Statement: stmt, Error: stmt.Error})
	stmt.Error = db.Error
	write.KeepScopes(stmt)
}

// Build implements clause.Expression. A Scope adds no SQL, so where GORM would build it, as in
// Where, the statement fails with [ErrInvalid].
func (Scope) Build(builder clause.Builder) {
	_ = builder.AddError(lock.Wrap(ErrInvalid, errMisplacedScope))
}

var errMisplacedScope = errors.New("a Lock belongs in Scopes, Clauses or gorm.G")
