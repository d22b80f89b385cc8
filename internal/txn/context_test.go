package txn_test

import (
	"context"
	"database/sql"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/txn"
)

// joined returns the transaction in which a statement of db would run under ctx, or nil.
func joined(ctx context.Context, t *testing.T, db *gorm.DB) *txn.Transaction {
	t.Helper()
	db = db.WithContext(ctx)
	txn.JoinContext(db)
	require.NoError(t, db.Error)
	return txn.On(db.Statement.ConnPool)
}

func TestContextGivesEachDatabaseItsOwnTransaction(t *testing.T) {
	one, two, three := openSQLite(t, applock.JoinContext()), openSQLite(t, applock.JoinContext()), openSQLite(t, applock.JoinContext())
	require.NoError(t, applock.WithAppLock(one, "a", func(outer *gorm.DB) error {
		var ctx context.Context
		require.NoError(t, applock.WithAppLock(two.WithContext(outer.Statement.Context), "a", func(inner *gorm.DB) error {
			ctx = inner.Statement.Context
			assert.Same(t, txn.On(outer.Statement.ConnPool), joined(ctx, t, one))
			assert.Same(t, txn.On(inner.Statement.ConnPool), joined(ctx, t, two))
			assert.Nil(t, joined(ctx, t, three))
			assert.Nil(t, joined(txn.Detach(ctx), t, one))
			assert.Nil(t, joined(txn.Detach(ctx), t, two))

			own := two.WithContext(txn.Detach(ctx)).Begin()
			defer own.Rollback()
			require.NoError(t, own.Error)
			mixed := own.WithContext(ctx)
			txn.JoinContext(mixed)
			assert.ErrorIs(t, mixed.Error, applock.ErrInvalid, "the handle and the context have different transactions")
			return nil
		}))
		ended := two.WithContext(ctx)
		txn.JoinContext(ended)
		assert.ErrorIs(t, ended.Error, sql.ErrTxDone)
		assert.Same(t, txn.On(outer.Statement.ConnPool), joined(ctx, t, one), "the outer one goes on")
		return nil
	}))
}

type contextKey string

func TestDetachDropsOnlyWhatTransactionsHaveAdded(t *testing.T) {
	const bound, before, after = contextKey("bound"), contextKey("before"), contextKey("after")
	db := openSQLite(t, applock.BindContext(func(ctx context.Context, tx *gorm.DB) context.Context {
		return context.WithValue(ctx, bound, []*gorm.DB{tx}) // which == cannot compare
	}))
	root, cancel := context.WithCancel(context.WithValue(context.WithValue(t.Context(), bound, "earlier"), before, []int{1}))
	defer cancel()
	assert.Same(t, root, txn.Detach(root))

	var detached context.Context
	require.NoError(t, applock.Run(root, db, "a", func(ctx context.Context) error {
		return applock.Run(context.WithValue(ctx, after, 2), db, "b", func(ctx context.Context) error {
			detached = txn.Detach(ctx)
			return nil
		})
	}))
	assert.Equal(t, []any{nil, []int{1}, 2}, []any{detached.Value(bound), detached.Value(before), detached.Value(after)})
	require.NoError(t, applock.Run(detached, db, "a", func(ctx context.Context) error {
		assert.NotNil(t, joined(ctx, t, db), "a new transaction can travel in it")
		return nil
	}))
	assert.NoError(t, detached.Err())
	cancel()
	assert.ErrorIs(t, detached.Err(), context.Canceled)
}
