package applock

import (
	"errors"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/lock"
)

// Scope is a GORM scope that is also a clause, so it fits db.Scopes, db.Clauses and
// gorm.G[T](db, ...). Beware that gorm.G[T](db.Scopes(...)) drops every scope.
type Scope func(*gorm.DB) *gorm.DB

// Lock locks resource for one statement, before its hooks, until the outermost commit
// or rollback. Several on one statement, and the model's own names, form one sorted
// request.
//
// A write or Exec outside a transaction gets one, whatever SkipDefaultTransaction says.
// A read outside a transaction, and so FirstOrCreate, is [ErrNoTransaction].
func Lock(resource string, opts ...Option) Scope {
	m := &marker{resource: resource, opts: slices.Clone(opts)}
	return func(db *gorm.DB) *gorm.DB {
		db = db.Scopes() // the handle whose statement this is
		if _, err := pluginOf(db); err != nil && db.Error == nil {
			_ = db.AddError(err)
		}
		// A scope may run several times, and a clone shares the slice.
		if present := markersOf(db.Statement); !slices.Contains(present, m) {
			db.Statement.Clauses[markersKey] = clause.Clause{Expression: append(slices.Clip(present), m)}
		}
		return db
	}
}

// ModifyStatement implements gorm.StatementModifier.
func (s Scope) ModifyStatement(stmt *gorm.Statement) {
	db := s(&gorm.DB{Config: stmt.Config, Statement: stmt, Error: stmt.Error})
	stmt.Error = db.Error
}

// Build implements clause.Expression. A Scope adds no SQL, so it is an error anywhere
// that it would be built, as in Where.
func (Scope) Build(builder clause.Builder) {
	_ = builder.AddError(lock.Wrap(ErrInvalid, errMisplacedScope))
}

var errMisplacedScope = errors.New("a Lock belongs in Scopes, Clauses or gorm.G")

// A scope runs before BEGIN, so it only leaves a marker for the callbacks. Clauses,
// unlike settings, do not leak into association saves and preloads.
const markersKey = "applock:locks"

type marker struct {
	resource string
	opts     []Option
}

type markers []*marker

// Build implements clause.Expression.
func (markers) Build(clause.Builder) {}

func markersOf(stmt *gorm.Statement) markers {
	present, _ := stmt.Clauses[markersKey].Expression.(markers)
	return present
}

// addMarkers sorts a statement's scopes into the request. Each has its own mode and
// principal; of their other options the last counts.
func (r *request) addMarkers(present markers) error {
	principal := r.principal
	for _, m := range present {
		r.mode, r.also = Exclusive, nil
		if err := r.add([]string{m.resource}, m.opts); err != nil {
			return err
		}
		r.principal = principal
	}
	return r.seal()
}
