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
