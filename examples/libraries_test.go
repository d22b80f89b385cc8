package examples_test

import (
	"context"
	"errors"
	"testing"

	"github.com/DATA-DOG/go-sqlmock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gen"
	"gorm.io/gen/field"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applocktest"
	"github.com/gorm-applock/applock/internal/testdb"
)

// These tests are here because the library's own go.mod must not require what they import.

type coupon struct{ ID, Uses int }

// Generated query code embeds a gen.DO, and calls these methods.
func TestGenTakesALock(t *testing.T) {
	d := testdb.New(t, testdb.SQLite)
	db, rival, recorder := d.Open(t), d.Open(t), applocktest.NewRecorder(t)
	require.NoError(t, errors.Join(db.Use(applock.New(applock.JoinContext(), recorder)), rival.Use(applock.New()), db.AutoMigrate(&coupon{}), db.Create(&coupon{ID: 1}).Error))
	var coupons gen.DO
	coupons.UseDB(db)
	coupons.UseModel(&coupon{})
	id, uses := field.NewInt("coupons", "id"), field.NewInt("coupons", "uses")
	use := func(q gen.Dao) error {
		_, err := q.Where(id.Eq(1)).UpdateSimple(uses.Add(1))
		return err
	}
	locked := coupons.Clauses(applock.Lock("coupon:1", applock.Timeout(0)))
	require.NoError(t, applock.WithAppLock(rival, "coupon:1", func(tx *gorm.DB) error {
		assert.ErrorIs(t, use(locked), applock.ErrTimeout)
		return tx.Take(&coupon{}).Error
	}))
	require.NoError(t, use(coupons.Clauses(applock.Lock("coupon:1"))))
	assert.Len(t, recorder.Requests(), 2)
	assert.ErrorIs(t, applock.Run(t.Context(), db, "coupon:1", func(ctx context.Context) error {
		return errors.Join(use(coupons.WithContext(ctx)), errors.ErrUnsupported)
	}), errors.ErrUnsupported)
	var stored coupon
	require.NoError(t, rival.Take(&stored).Error)
	assert.Equal(t, 1, stored.Uses)
}

func TestSqlmockSeesAPlainTransaction(t *testing.T) {
	pool, mock, err := sqlmock.New()
	require.NoError(t, err)
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}))
	require.NoError(t, err)
	require.NoError(t, errors.Join(db.Use(applocktest.GrantAll()), db.Use(applock.New())))
	mock.ExpectBegin()
	mock.ExpectExec("UPDATE").WillReturnResult(sqlmock.NewResult(0, 1))
	mock.ExpectCommit()
	require.NoError(t, applock.WithAppLock(db, "coupon:1", func(tx *gorm.DB) error { return tx.Model(&coupon{ID: 1}).Update("uses", 1).Error }))
	assert.NoError(t, mock.ExpectationsWereMet())
}

type post struct {
	ID       int
	Comments []comment
}

type comment struct {
	ID, PostID int
	Text       string
}

// The oldest GORM that the library supports has no clause.Association.
func TestAssociationClauseNeverRunsUnlocked(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, rival := d.Open(t), d.Open(t)
		before := []comment{{ID: 1, PostID: 1, Text: "old"}}
		require.NoError(t, errors.Join(db.Use(applock.New()), rival.Use(applock.New()),
			db.AutoMigrate(&post{}, &comment{}), db.Create(&post{ID: 1, Comments: before}).Error))
		change := func(op clause.AssociationOpType) error {
			set := clause.Association{Association: "Comments", Type: op, Set: clause.Assignments(map[string]any{"text": "new"})}
			_, err := gorm.G[post](db, applock.Lock("post:1", applock.Timeout(0))).Where("id = ?", 1).Set(set).Update(t.Context())
			return err
		}
		require.NoError(t, applock.WithAppLock(rival, "post:1", func(tx *gorm.DB) error {
			for _, op := range []clause.AssociationOpType{clause.OpUpdate, clause.OpDelete, clause.OpUnlink} {
				assert.ErrorIs(t, change(op), applock.ErrTimeout, op)
			}
			assert.ErrorIs(t, change(clause.OpCreate), applock.ErrNoTransaction, "it begins with a read")
			return tx.Take(&post{}).Error
		}))
		var stored []comment
		require.NoError(t, db.Find(&stored).Error)
		assert.Equal(t, before, stored)

		require.NoError(t, change(clause.OpUpdate))
		require.NoError(t, db.Find(&stored).Error)
		assert.Equal(t, []comment{{ID: 1, PostID: 1, Text: "new"}}, stored)
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}
