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

// Scope is a GORM scope that is also a clause, so it fits db.Scopes, db.Clauses and
// gorm.G[T](db, ...). Beware that gorm.G[T](db.Scopes(...)) drops every scope before it has run,
// so that statement takes no lock. The analyzer applockvet reports it.
type Scope func(*gorm.DB) *gorm.DB

// Lock locks resource for one statement, before its hooks, until the outermost commit
// or rollback. Several on one statement, and the model's own names, form one sorted
// request.
//
// A write or Exec outside a transaction gets one, whatever SkipDefaultTransaction says.
// A read outside a transaction, and so FirstOrCreate, is [ErrNoTransaction].
func Lock(resource string, opts ...Option) Scope {
	opts = slices.Clone(opts)
	scope := write.Scope(func(base acquire.Options) (acquire.Request, error) {
		return (&config{Options: base}).request([]string{resource}, opts)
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

// ModifyStatement implements gorm.StatementModifier.
func (s Scope) ModifyStatement(stmt *gorm.Statement) {
	db := s(&gorm.DB{Config: stmt.Config, Statement: stmt, Error: stmt.Error})
	stmt.Error = db.Error
	write.KeepScopes(stmt)
}

// Build implements clause.Expression. A Scope adds no SQL, so it is an error anywhere
// that it would be built, as in Where.
func (Scope) Build(builder clause.Builder) {
	_ = builder.AddError(lock.Wrap(ErrInvalid, errMisplacedScope))
}

var errMisplacedScope = errors.New("a Lock belongs in Scopes, Clauses or gorm.G")
