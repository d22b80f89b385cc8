package model_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestMaxLocksCountsNamesAndNotRows(t *testing.T) {
	world.Each(t, func(w *world.World) {
		tableOfRows(w, linesOfInvoices(5000, 1))
		db, events := recordedPool(w, applock.MaxLocks(1))
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
			wroteRows(w, 5000, tx.Model(&world.Line{}).Where("amount = 0").Update("amount", 1))
			return nil
		}))
		wroteRows(w, 5000, db.Where("invoice_id = ?", 1).Delete(&world.Line{}))
		assert.Equal(w, []string{"invoice:1"}, events.Granted())
	})
}

func TestGeneratedKeysCostNoLock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no MERGE")
		require.NoError(w, w.DB.Migrator().CreateTable(&world.Invoice{}, &world.Line{}))
		parents := make([]world.Invoice, 5000)
		for i := range parents {
			parents[i].Lines = []world.Line{{ID: 2*i + 1}, {ID: 2*i + 2}}
		}
		db, events := recordedPool(w)
		wroteRows(w, 5000, db.CreateInBatches(parents, 250))
		assert.Equal(w, 10000, countWhere(w, &world.Line{}, "invoice_id IS NOT NULL"))
		assert.Zero(w, len(events.Granted()))
	})
}

func TestGeneratedKeyIsFreeOnlyInItsOwnTransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&world.Invoice{}, &world.Line{}))
		db, events := recordedPool(w)
		var old, parent world.Invoice
		wroteRows(w, 1, db.Create(&old))
		wroteRows(w, 1, db.Create(&world.Line{ID: 1, InvoiceID: world.Ptr(int(old.ID))}))
		assert.Equal(w, []string{applock.Name("invoice", old.ID)}, events.Granted())

		events.Reset()
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
			wroteRows(w, 1, tx.Create(&parent))
			wroteRows(w, 1, tx.Create(&world.Line{ID: 2, InvoiceID: world.Ptr(int(parent.ID))}))
			wroteRows(w, 1, tx.Model(&world.Line{ID: 1}).Update("invoice_id", parent.ID))
			return nil
		}))
		assert.Equal(w, []string{applock.Name("invoice", old.ID)}, events.Granted(), "the line's old parent is still locked")

		events.Reset()
		wroteRows(w, 1, db.Delete(&world.Line{ID: 2}))
		assert.Equal(w, []string{applock.Name("invoice", parent.ID)}, events.Granted())
	})
}

func TestStatementCacheStaysSmall(t *testing.T) {
	world.Each(t, func(w *world.World) {
		tableOfRows(w, linesOfInvoices(300, 300))
		db, runs := w.Configured(&gorm.Config{PrepareStmt: true}), world.Size(25, 200)
		if w.Engine == testdb.SQLServer { // each lock is a procedure call
			runs = 25
		}
		for run := range runs {
			require.True(w, wroteRows(w, 101, db.Model(&world.Line{}).Where("id > ? AND id <= ?", run, run+101).Update("amount", 1+run)))
		}
		assert.Less(w, len(db.ConnPool.(*gorm.PreparedStmtDB).Stmts.Keys()), 10)
	})
}

func TestRefusalSaysWhatToWriteAndReachesObservers(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		seeded := w.Contents()
		db, events := recordedPool(w, applock.MaxLocks(1))
		for name, c := range map[string]struct {
			want     error
			mentions []string
			write    func() *gorm.DB
		}{
			"expression": {applock.ErrUnsupported, []string{"Line", "InvoiceID", "SkipModelLocks"},
				func() *gorm.DB { return db.Model(&world.Line{ID: 1}).Update("invoice_id", gorm.Expr("invoice_id + 1")) }},
			"two names": {applock.ErrTooManyLocks, []string{"Line", "MaxLocks", "LockInBatches"},
				func() *gorm.DB { return db.Model(&world.Line{}).Where("amount > 0").Update("amount", 1) }},
		} {
			w.Sub(name, func(w *world.World) {
				events.Reset()
				err := c.write().Error
				require.ErrorIs(w, err, c.want)
				for _, word := range c.mentions {
					assert.ErrorContains(w, err, word)
				}
				assert.Equal(w, seeded, w.Contents())

				results := events.Of(applock.EventResult)
				require.NotEmpty(w, results)
				assert.Len(w, events.Of(applock.EventWait), len(results))
				last := results[len(results)-1]
				assert.Equal(w, applock.OutcomeError, last.Outcome)
				assert.ErrorIs(w, last.Err, c.want)
				assert.NotEmpty(w, last.Locks, "observers read Locks[0] of a result, as the manual's does")
				assert.Empty(w, events.Of(applock.EventReport))
			})
		}
	})
}
