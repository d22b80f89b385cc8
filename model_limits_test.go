package applock_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestMaxLocksCountsNamesAndNotRows(t *testing.T) {
	each(t, func(w *world) {
		w.tableOfRows(linesOfInvoices(5000, 1))
		db, events := w.recordedPool(applock.MaxLocks(1))
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
			w.wroteRows(5000, tx.Model(&line{}).Where("amount = 0").Update("amount", 1))
			return nil
		}))
		w.wroteRows(5000, db.Where("invoice_id = ?", 1).Delete(&line{}))
		assert.Equal(w, []string{"invoice:1"}, events.granted())
	})
}

func TestGeneratedKeysCostNoLock(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no MERGE")
		require.NoError(w, w.db.Migrator().CreateTable(&invoice{}, &line{}))
		parents := make([]invoice, 5000)
		for i := range parents {
			parents[i].Lines = []line{{ID: 2*i + 1}, {ID: 2*i + 2}}
		}
		db, events := w.recordedPool()
		w.wroteRows(5000, db.CreateInBatches(parents, 250))
		assert.Equal(w, 10000, w.countWhere(&line{}, "invoice_id IS NOT NULL"))
		assert.Zero(w, len(events.granted()))
	})
}

func TestGeneratedKeyIsFreeOnlyInItsOwnTransaction(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&invoice{}, &line{}))
		db, events := w.recordedPool()
		var old, parent invoice
		w.wroteRows(1, db.Create(&old))
		w.wroteRows(1, db.Create(&line{ID: 1, InvoiceID: ptr(int(old.ID))}))
		assert.Equal(w, []string{applock.Name("invoice", old.ID)}, events.granted())

		events.reset()
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
			w.wroteRows(1, tx.Create(&parent))
			w.wroteRows(1, tx.Create(&line{ID: 2, InvoiceID: ptr(int(parent.ID))}))
			w.wroteRows(1, tx.Model(&line{ID: 1}).Update("invoice_id", parent.ID))
			return nil
		}))
		assert.Equal(w, []string{applock.Name("invoice", old.ID)}, events.granted(), "the line's old parent is still locked")

		events.reset()
		w.wroteRows(1, db.Delete(&line{ID: 2}))
		assert.Equal(w, []string{applock.Name("invoice", parent.ID)}, events.granted())
	})
}

func TestStatementCacheStaysSmall(t *testing.T) {
	each(t, func(w *world) {
		w.tableOfRows(linesOfInvoices(300, 300))
		db, runs := w.configured(&gorm.Config{PrepareStmt: true}), 200
		if w.Engine == testdb.SQLServer { // each lock is a procedure call
			runs = 25
		}
		for run := range runs {
			require.True(w, w.wroteRows(101, db.Model(&line{}).Where("id > ? AND id <= ?", run, run+101).Update("amount", 1+run)))
		}
		assert.Less(w, len(db.ConnPool.(*gorm.PreparedStmtDB).Stmts.Keys()), 10)
	})
}

func TestRefusalSaysWhatToWriteAndReachesObservers(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		seeded := w.contents()
		db, events := w.recordedPool(applock.MaxLocks(1))
		for name, c := range map[string]struct {
			want     error
			mentions []string
			write    func() *gorm.DB
		}{
			"expression": {applock.ErrUnsupported, []string{"line", "InvoiceID", "SkipModelLocks"},
				func() *gorm.DB { return db.Model(&line{ID: 1}).Update("invoice_id", gorm.Expr("invoice_id + 1")) }},
			"two names": {applock.ErrTooManyLocks, []string{"line", "MaxLocks", "LockInBatches"},
				func() *gorm.DB { return db.Model(&line{}).Where("amount > 0").Update("amount", 1) }},
		} {
			w.sub(name, func(w *world) {
				events.reset()
				err := c.write().Error
				require.ErrorIs(w, err, c.want)
				for _, word := range c.mentions {
					assert.ErrorContains(w, err, word)
				}
				assert.Equal(w, seeded, w.contents())

				results := events.of(applock.EventResult)
				require.NotEmpty(w, results)
				assert.Len(w, events.of(applock.EventWait), len(results))
				last := results[len(results)-1]
				assert.Equal(w, applock.OutcomeError, last.Outcome)
				assert.ErrorIs(w, last.Err, c.want)
				assert.NotEmpty(w, last.Locks, "observers read Locks[0] of a result, as the manual's does")
				assert.Empty(w, events.of(applock.EventReport))
			})
		}
	})
}
