package testweb

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// Access is a way in which a repository reaches the request's transaction.
type Access struct {
	options []applock.Option
	handle  func(ctx context.Context, db, tx *gorm.DB) *gorm.DB
}

// Accesses are all the ways.
var Accesses = map[string]Access{
	"Tx": {handle: func(_ context.Context, _, tx *gorm.DB) *gorm.DB { return tx }},
	"JoinContext": {
		[]applock.Option{applock.JoinContext()},
		func(ctx context.Context, db, _ *gorm.DB) *gorm.DB { return db.WithContext(ctx) },
	},
	"BindContext": {
		[]applock.Option{applock.BindContext(func(ctx context.Context, tx *gorm.DB) context.Context { return context.WithValue(ctx, ownKey{}, tx) })},
		func(ctx context.Context, _, _ *gorm.DB) *gorm.DB {
			return ctx.Value(ownKey{}).(*gorm.DB).WithContext(ctx)
		},
	},
}

type ownKey struct{}

// Each runs test on each engine and with each access. The service has a pool of one, so a
// statement outside the transaction never returns.
func Each(t *testing.T, test func(t *testing.T, s *Service)) {
	for name, access := range Accesses {
		t.Run(name, func(t *testing.T) {
			testdb.Each(t, func(t *testing.T, d *testdb.Database) {
				s := New(t, d, append([]applock.Option{applock.StrictOrder(), applock.Timeout(applock.Forever)}, access.options...)...)
				s.access = access
				pool, err := s.DB.DB()
				require.NoError(t, err)
				pool.SetMaxOpenConns(1)
				test(t, s)
			})
		})
	}
}
