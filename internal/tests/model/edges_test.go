package model_test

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
	"github.com/gorm-applock/applock/internal/tests/world"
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
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no MERGE")
		require.NoError(w, w.DB.Migrator().CreateTable(&bill{}))
		var events world.Recorder
		db := w.Pool(applock.Observe(&events))
		for _, owner := range []string{"ann", "bob"} {
			events.Reset()
			require.NoError(w, db.Save([]bill{{ID: 481, Owned: &Owned{&ownerKey{owner}}, Customer: party{7}}}).Error)
		}
		assert.ElementsMatch(w, []string{"bill:481", "owner:ann", "owner:bob"}, events.Granted())
	})
}

type textKeyed struct {
	ID string `gorm:"primaryKey;type:uuid"`
}

func (textKeyed) AppLocks() []applock.Template { return []applock.Template{{Name: "key:{ID}"}} }

func TestUUIDColumnIsNamedAsItIsStored(t *testing.T) {
	w, _ := world.Scripted(t, nil)
	got, err := applock.NamesOf(w.DB, textKeyed{strings.ToUpper(world.FirstAccount.String())})
	require.NoError(t, err)
	assert.Equal(t, []string{applock.Name("key", world.FirstAccount)}, got)
}

type remittance struct {
	ID           int `gorm:"primaryKey;autoIncrement:false"`
	FromID, ToID uint
	From, To     *world.Invoice `gorm:"constraint:-"`
}

func TestSavedParentsJoinTheSortedRequest(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no MERGE")
		w.CreateModels()
		require.NoError(w, w.DB.Migrator().CreateTable(&remittance{}))
		var events world.Recorder
		db := w.Pool(applock.StrictOrder(), applock.Observe(&events))
		require.NoError(w, db.Create(&remittance{ID: 1, From: world.InvoiceNo(2), To: world.InvoiceNo(1)}).Error)
		require.NoError(w, db.Create(&world.Payment{ID: 9, TenantID: world.Tenant(7), Invoice: world.InvoiceNo(2)}).Error)
		events.Reset()
		require.NoError(w, db.Omit("From").Create(&remittance{ID: 2, From: world.InvoiceNo(2), To: world.InvoiceNo(1)}).Error)
		assert.Equal(w, []string{"invoice:1"}, events.Granted())
	})
}

func TestReusedChainCommitsOnce(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		chain := w.DB.Omit("Amount").Session(&gorm.Session{SkipHooks: true}).Omit("Amount")
		require.NoError(w, chain.Create(&world.Line{ID: 8}).Error)
		assert.NoError(w, chain.Create(&world.Line{ID: 9, InvoiceID: world.Ptr(1)}).Error)
	})
}

func TestRowsThatAHookMakesMatchAreWritten(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db := w.DB.WithContext(world.WithHook(w.Context(), func(name string, tx *gorm.DB) error {
			if name == "after" {
				assert.Equal(w, applock.Exclusive, w.Held(tx, "invoice:2"))
				return nil
			}
			return tx.Table("lines").Where("id = 3").Update("amount", 10).Error
		}))
		assert.EqualValues(w, 2, db.Model(&world.Line{}).Where("amount = 10").Update("amount", 11).RowsAffected)
	})
}

func TestSubqueryInAnOldSnapshotMissesNoRow(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		pay := func(tx *gorm.DB) *gorm.DB {
			return tx.Model(&world.Invoice{}).Where("id IN (?)", tx.Model(&world.Line{}).Select("invoice_id").Where("amount = 99")).Update("status", "paid")
		}
		tx := w.Begin(w.DB)
		require.NoError(w, tx.Take(&world.Line{}).Error)
		require.NoError(w, w.Rival.Create(&world.Line{ID: 9, InvoiceID: world.Ptr(3), Amount: 99}).Error)
		require.NoError(w, w.Rival.Create(&world.Line{ID: 8, InvoiceID: world.Ptr(2), Amount: 98}).Error)
		if refusesOldSnapshots(w) {
			assert.ErrorIs(w, pay(tx).Error, applock.ErrStaleSnapshot)
			return
		}
		assert.EqualValues(w, 1, pay(tx).RowsAffected)

		world.SQLDB(w, w.DB).SetMaxOpenConns(1)
		paid := tx.Model(&world.Invoice{}).Where("id IN (SELECT invoice_id FROM ? WHERE amount = 98 UNION SELECT 9)", clause.Table{Name: "lines"}).Update("status", "paid")
		assert.NoError(w, paid.Error)
		assert.EqualValues(w, 1, paid.RowsAffected, "with no spare connection")
		assert.Equal(w, applock.Exclusive, w.Held(tx, "invoice:2"))
	}, world.Servers...)
}

func TestMoveInATransactionLetsTheOldParentsHolderFinish(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		var mover <-chan error
		require.NoError(w, applock.WithAppLock(w.Rival, "invoice:1", func(tx *gorm.DB) error {
			mover = world.Start(func() error {
				return w.DB.Transaction(func(tx *gorm.DB) error { return tx.Save(&world.Line{ID: 1, InvoiceID: world.Ptr(2), Amount: 10}).Error })
			})
			w.AwaitServerWaiters(1)
			return tx.Model(&world.Line{ID: 1}).Update("amount", 11).Error
		}))
		assert.NoError(w, <-mover)
		assert.NoError(w, w.Pool(applock.StrictOrder()).Transaction(func(tx *gorm.DB) error { return tx.Save(&world.Line{ID: 2, InvoiceID: world.Ptr(2), Amount: 10}).Error }))
	}, world.Servers...)
}

func TestRecordLockRunsScopesFirst(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		require.NoError(w, w.DB.Table("archive").Migrator().CreateTable(&world.Line{}))
		require.NoError(w, w.DB.Table("archive").Create(&world.Line{ID: 1, InvoiceID: world.Ptr(9), Amount: 0}).Error)
		archive := w.DB.Scopes(func(db *gorm.DB) *gorm.DB { return db.Table("archive") }, applock.Lock("a"))
		require.NoError(w, applock.WithRecordLock(archive, &world.Line{ID: 1}, func(tx *gorm.DB) error {
			assert.Equal(w, []applock.Mode{applock.Exclusive, applock.Exclusive}, []applock.Mode{w.Held(tx, "a"), w.Held(tx, "invoice:9")})
			return nil
		}, applock.StrictOrder()))
		assert.ErrorIs(w, applock.WithRecordLock(w.DB.Select("amount"), &world.Line{ID: 1}, w.MustNotRun), applock.ErrInvalid)
	})
}

func TestWriteInATransactionDoesNotQueueBehindAMigration(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		tx := w.Begin(w.DB)
		require.NoError(w, tx.Create(&world.Line{ID: 9}).Error)
		migration := world.Start(func() error { return w.Rival.Exec("ALTER TABLE `lines` ADD COLUMN note int").Error })
		w.Await("the migration's wait", func() bool {
			var waiting int
			err := w.Rival.Raw("SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE db = DATABASE() AND state LIKE '%metadata lock%'").Scan(&waiting).Error
			return err == nil && waiting == 1
		})
		assert.EqualValues(w, 2, tx.Model(&world.Line{}).Where("invoice_id = ?", 1).Update("amount", 1).RowsAffected)
		require.NoError(w, tx.Commit().Error)
		assert.NoError(w, <-migration)
	}, testdb.MySQL)
}
