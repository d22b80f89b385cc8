package applock_test

import (
	"database/sql"
	"database/sql/driver"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

type party struct{ ID int }

// Owned is exported so that GORM sees through the pointer to it.
type Owned struct {
	Owner *ownerKey `gorm:"size:36"`
}

func (Owned) AppLocks() []applock.Template {
	return []applock.Template{{Name: "bill:{ID}"}, {Name: "owner:{Owner}"}}
}

// ownerKey's Value needs a pointer.
type ownerKey struct{ Text string }

func (k *ownerKey) Value() (driver.Value, error) {
	if k == nil {
		return nil, nil
	}
	return k.Text, nil
}

func (k *ownerKey) Scan(stored any) error {
	var text sql.NullString
	err := text.Scan(stored)
	k.Text = text.String
	return err
}

type bill struct {
	ID int `gorm:"primaryKey;autoIncrement:false"`
	*Owned
	Customer party `gorm:"embedded;embeddedPrefix:customer_"`
}

func TestEmbeddedStructsAndValuers(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no MERGE")
		require.NoError(w, w.db.Migrator().CreateTable(&bill{}))
		var events recorder
		db := w.pool(applock.Observe(&events))
		for _, owner := range []string{"ann", "bob"} {
			events.reset()
			require.NoError(w, db.Save([]bill{{ID: 481, Owned: &Owned{&ownerKey{owner}}, Customer: party{7}}}).Error)
		}
		assert.ElementsMatch(w, []string{"bill:481", "owner:ann", "owner:bob"}, events.granted())
	})
}

type textKeyed struct {
	ID string `gorm:"primaryKey;type:uuid"`
}

func (textKeyed) AppLocks() []applock.Template { return []applock.Template{{Name: "key:{ID}"}} }

func TestUUIDColumnIsNamedAsItIsStored(t *testing.T) {
	w, _ := scripted(t, nil)
	got, err := applock.NamesOf(w.db, textKeyed{strings.ToUpper(firstAccount.String())})
	require.NoError(t, err)
	assert.Equal(t, []string{applock.Name("key", firstAccount)}, got)
}

type remittance struct {
	ID           int `gorm:"primaryKey;autoIncrement:false"`
	FromID, ToID uint
	From, To     *invoice `gorm:"constraint:-"`
}

func TestSavedParentsJoinTheSortedRequest(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no MERGE")
		w.createModels()
		require.NoError(w, w.db.Migrator().CreateTable(&remittance{}))
		var events recorder
		db := w.pool(applock.StrictOrder(), applock.Observe(&events))
		require.NoError(w, db.Create(&remittance{ID: 1, From: invoiceNo(2), To: invoiceNo(1)}).Error)
		require.NoError(w, db.Create(&payment{ID: 9, TenantID: tenant(7), Invoice: invoiceNo(2)}).Error)
		events.reset()
		require.NoError(w, db.Omit("From").Create(&remittance{ID: 2, From: invoiceNo(2), To: invoiceNo(1)}).Error)
		assert.Equal(w, []string{"invoice:1"}, events.granted())
	})
}

func TestReusedChainCommitsOnce(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		chain := w.db.Omit("Amount").Session(&gorm.Session{SkipHooks: true}).Omit("Amount")
		require.NoError(w, chain.Create(&line{ID: 8}).Error)
		assert.NoError(w, chain.Create(&line{ID: 9, InvoiceID: ptr(1)}).Error)
	})
}

func TestRowsThatAHookMakesMatchAreWritten(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		db := w.db.WithContext(withHook(w.Context(), func(name string, tx *gorm.DB) error {
			if name == "after" {
				assert.Equal(w, applock.Exclusive, w.held(tx, "invoice:2"))
				return nil
			}
			return tx.Table("lines").Where("id = 3").Update("amount", 10).Error
		}))
		assert.EqualValues(w, 2, db.Model(&line{}).Where("amount = 10").Update("amount", 11).RowsAffected)
	})
}

func TestSubqueryInAnOldSnapshotMissesNoRow(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		pay := func(tx *gorm.DB) *gorm.DB {
			return tx.Model(&invoice{}).Where("id IN (?)", tx.Model(&line{}).Select("invoice_id").Where("amount = 99")).Update("status", "paid")
		}
		tx := w.begin(w.db)
		require.NoError(w, tx.Take(&line{}).Error)
		require.NoError(w, w.rival.Create(&line{9, ptr(3), 99}).Error)
		require.NoError(w, w.rival.Create(&line{8, ptr(2), 98}).Error)
		assert.EqualValues(w, 1, pay(tx).RowsAffected)

		sqlDB(w, w.db).SetMaxOpenConns(1)
		paid := tx.Model(&invoice{}).Where("id IN (SELECT invoice_id FROM ? WHERE amount = 98 UNION SELECT 9)", clause.Table{Name: "lines"}).Update("status", "paid")
		assert.NoError(w, paid.Error)
		assert.EqualValues(w, 1, paid.RowsAffected, "with no spare connection")
		assert.Equal(w, applock.Exclusive, w.held(tx, "invoice:2"))
	}, servers...)
}

func TestMoveInATransactionLetsTheOldParentsHolderFinish(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		var mover <-chan error
		require.NoError(w, applock.WithAppLock(w.rival, "invoice:1", func(tx *gorm.DB) error {
			mover = start(func() error {
				return w.db.Transaction(func(tx *gorm.DB) error { return tx.Save(&line{1, ptr(2), 10}).Error })
			})
			w.awaitServerWaiters(1)
			return tx.Model(&line{ID: 1}).Update("amount", 11).Error
		}))
		assert.NoError(w, <-mover)
		assert.NoError(w, w.pool(applock.StrictOrder()).Transaction(func(tx *gorm.DB) error { return tx.Save(&line{2, ptr(2), 10}).Error }))
	}, servers...)
}

func TestRecordLockRunsScopesFirst(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		require.NoError(w, w.db.Table("archive").Migrator().CreateTable(&line{}))
		require.NoError(w, w.db.Table("archive").Create(&line{1, ptr(9), 0}).Error)
		archive := w.db.Scopes(func(db *gorm.DB) *gorm.DB { return db.Table("archive") }, applock.Lock("a"))
		require.NoError(w, applock.WithRecordLock(archive, &line{ID: 1}, func(tx *gorm.DB) error {
			assert.Equal(w, []applock.Mode{applock.Exclusive, applock.Exclusive}, []applock.Mode{w.held(tx, "a"), w.held(tx, "invoice:9")})
			return nil
		}, applock.StrictOrder()))
		assert.ErrorIs(w, applock.WithRecordLock(w.db.Select("amount"), &line{ID: 1}, w.mustNotRun), applock.ErrInvalid)
	})
}

func TestWriteInATransactionDoesNotQueueBehindAMigration(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		tx := w.begin(w.db)
		require.NoError(w, tx.Create(&line{ID: 9}).Error)
		migration := start(func() error { return w.rival.Exec("ALTER TABLE `lines` ADD COLUMN note int").Error })
		w.await("the migration's wait", func() bool {
			var waiting int
			err := w.rival.Raw("SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE db = DATABASE() AND state LIKE '%metadata lock%'").Scan(&waiting).Error
			return err == nil && waiting == 1
		})
		assert.EqualValues(w, 2, tx.Model(&line{}).Where("invoice_id = ?", 1).Update("amount", 1).RowsAffected)
		require.NoError(w, tx.Commit().Error)
		assert.NoError(w, <-migration)
	}, testdb.MySQL)
}
