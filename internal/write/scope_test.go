package write

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

func TestScopesKeepTheirOwnPrincipalAndShareTheLastOptions(t *testing.T) {
	stmt := &gorm.Statement{Clauses: map[string]clause.Clause{}}
	on := func(name, principal string) lock.Lock {
		return lock.Lock{Key: lock.Key{Name: name, Principal: principal}}
	}
	for _, c := range []struct {
		name, principal string
		retries         int
	}{{"b", "dbo", 1}, {"a", "", 2}} {
		scope := Scope(func(o acquire.Options, _ acquire.Route) (acquire.Request, error) {
			o.Principal, o.Retries = cmp.Or(c.principal, o.Principal), c.retries
			return acquire.Request{Options: o}.With([]lock.Lock{on(c.name, o.Principal)})
		})
		scope.AddTo(stmt)
		scope.AddTo(stmt)
	}
	require.Len(t, scopesOf(stmt), 2)

	base := acquire.Options{Principal: lock.Public, Inherited: acquire.Inherited{MaxLocks: 3}}
	r, err := withScopes(acquire.Request{Options: base}, acquire.Route{}, stmt, []lock.Lock{on("c", lock.Public)})
	require.NoError(t, err)
	assert.Equal(t, []lock.Lock{on("a", lock.Public), on("b", "dbo"), on("c", lock.Public)}, r.Locks)
	assert.Equal(t, lock.Public, r.Principal)
	assert.Equal(t, 2, r.Retries)

	_, err = withScopes(acquire.Request{Options: base}, acquire.Route{}, stmt, []lock.Lock{on("c", lock.Public), on("d", lock.Public)})
	assert.ErrorIs(t, err, lock.ErrTooManyLocks)
}
