package write

import (
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txn"
)

// Scope is a Lock on a statement. Given the options so far, it returns its own request.
type Scope txn.MakeRequest

// A scope runs before BEGIN, so it only leaves a marker for the callbacks. Clauses,
// unlike settings, do not leak into association saves and preloads.
const scopesKey = "applock:locks"

type scopes []*Scope

// Build implements clause.Expression.
func (scopes) Build(clause.Builder) {}

func scopesOf(stmt *gorm.Statement) scopes {
	present, _ := stmt.Clauses[scopesKey].Expression.(scopes)
	return present
}

// AddTo marks a statement. A scope may run several times, and a clone shares the slice.
func (s *Scope) AddTo(stmt *gorm.Statement) {
	if present := scopesOf(stmt); !slices.Contains(present, s) {
		stmt.Clauses[scopesKey] = clause.Clause{Expression: append(slices.Clip(present), s)}
	}
}

// KeepScopes has a statement's scopes outlast gorm.G, which drops the clauses of its handle.
func KeepScopes(stmt *gorm.Statement) {
	gormx.Carry(stmt.DB, slices.Concat(gormx.TakeCarried[scopes](stmt.DB), scopesOf(stmt)))
}

// RestoreScopes gives a statement the scopes that gorm.G dropped. Its hooks and associations do not get them.
func RestoreScopes(db *gorm.DB) {
	for _, s := range gormx.TakeCarried[scopes](db) {
		if !slices.Contains(scopesOf(db.Statement), s) && gormx.StartedByGenerics() {
			s.AddTo(db.Statement)
		}
	}
}

// adoptScopes gives a write the scopes of the subqueries in its conditions.
func adoptScopes(stmt *gorm.Statement) {
	for _, query := range gormx.Subqueries(stmt) {
		for _, s := range scopesOf(query) {
			s.AddTo(stmt)
		}
	}
}

// withScopes returns r with more locks, and those of the statement's scopes. Each scope has its own
// mode and principal; of their other options the last counts.
func withScopes(r acquire.Request, route acquire.Route, stmt *gorm.Statement, more []lock.Lock) (acquire.Request, error) {
	locks := slices.Concat(r.Locks, more)
	for _, scope := range scopesOf(stmt) {
		own, err := (*scope)(r.Options, route)
		if err != nil {
			return r, err
		}
		own.Principal = r.Principal
		r.Options, locks = own.Options, append(locks, own.Locks...)
	}
	return r.With(locks)
}
