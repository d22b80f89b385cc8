package applock_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func reportedNames(e applock.Event) string {
	var names []string
	for _, claim := range e.Locks {
		names = append(names, claim.Resource)
	}
	return strings.Join(names, " ")
}

// onlyReport returns the one event since the last call, which must be a report.
func (w *world) onlyReport(events *recorder) applock.Event {
	w.Helper()
	defer events.reset()
	assert.Empty(w, events.of(applock.EventWait))
	reports := events.of(applock.EventReport)
	require.Len(w, reports, 1)
	return reports[0]
}

func TestReportOnlySendsTheWritesOfPlainGORM(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		log, events := newStatementLog(), &recorder{}
		config := &gorm.Config{Logger: log, NowFunc: func() time.Time { return time.Date(2026, 1, 31, 0, 0, 0, 0, time.UTC) }}
		plain, reporting := w.Open(w, config), w.configured(config, applock.ReportOnly(), applock.Observe(events))
		for _, f := range forms {
			w.sub(f.name, func(w *world) {
				w.needsForm(f)
				w.seed()
				want := f.write(plain)
				writes, contents := log.takeWrites(), w.contents()

				w.seed()
				events.reset()
				got := f.write(reporting)
				assert.Equal(w, writes, log.takeWrites())
				assert.Equal(w, fmt.Sprint(want.RowsAffected, want.Error), fmt.Sprint(got.RowsAffected, got.Error))
				assert.Equal(w, contents, w.contents())
				assert.Empty(w, events.of(applock.EventWait))
			})
		}
	})
}

func TestReportOnlyReportsEachWriteAndWaitsForNone(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		db, events := w.recordedPool(applock.ReportOnly(), noWait)
		for _, f := range []form{
			{"create", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Create(&line{9, ptr(3), 0}) }},
			{"create with no name", "", func(db *gorm.DB) *gorm.DB { return db.Create(&line{ID: 9}) }},
			{"key from a hook", "account:" + hookedAccount.String(), func(db *gorm.DB) *gorm.DB { return db.Create(&account{}) }},
			{"move", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Save(&line{1, ptr(2), 0}) }},
			{"update", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Model(&line{}).Where("amount > 0").Update("amount", 0) }},
			{"delete", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Delete(&line{}, 3) }},
			{"soft delete", "invoice:1", func(db *gorm.DB) *gorm.DB { return db.Delete(invoiceNo(1)) }},
		} {
			w.sub(f.name, func(w *world) {
				for _, inTransaction := range []bool{false, true} {
					w.seed()
					release := func() {}
					if w.Engine != testdb.SQLite && f.locks != "" {
						release = w.hold(w.rival, strings.Fields(f.locks)[0])
					}
					if inTransaction {
						require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return f.write(tx).Error }))
					} else {
						require.NoError(w, f.write(db).Error)
					}
					release()
					report := w.onlyReport(events)
					assert.Equal(w, f.locks, reportedNames(report))
					assert.NoError(w, report.Err)
				}
			})
		}
		w.wroteRows(1, db.Create(&payment{ID: 9, TenantID: tenant(7), InvoiceID: 1}))
		assert.Equal(w, []applock.Claim{{Resource: "invoice:1", Mode: applock.Exclusive}, {Resource: "tenant:7", Mode: applock.Shared}}, w.onlyReport(events).Locks)
	})
}

func TestReportOnlyReportsARefusalAndWrites(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		db, events := w.recordedPool(applock.ReportOnly(), applock.MaxLocks(1))
		w.wroteRows(4, db.Model(&line{}).Where("amount > 0").Update("amount", 1))
		assert.ErrorIs(w, w.onlyReport(events).Err, applock.ErrTooManyLocks)
		w.wroteRows(1, db.Model(&line{ID: 1}).Update("invoice_id", gorm.Expr("invoice_id + 1")))
		assert.ErrorIs(w, w.onlyReport(events).Err, applock.ErrUnsupported)
	})
}

func TestReportOnlyLookupThatFailsHarmsNoTransaction(t *testing.T) {
	each(t, func(w *world) {
		// The template's column has yet to be added.
		require.NoError(w, w.rival.Exec("CREATE TABLE ? (id int PRIMARY KEY, amount int)", clause.Table{Name: "lines"}).Error)
		require.NoError(w, w.rival.Exec("INSERT INTO ? VALUES (1, 0)", clause.Table{Name: "lines"}).Error)
		db, events := w.recordedPool(applock.ReportOnly())
		write := func(db *gorm.DB) {
			w.wroteRows(1, db.Model(&line{}).Where("id = 1").Update("amount", gorm.Expr("amount + 1")))
			assert.Error(w, w.onlyReport(events).Err)
		}
		write(db)
		for _, connections := range []int{0, 1} {
			sqlDB(w, db).SetMaxOpenConns(connections)
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
				write(tx)
				write(tx)
				return nil
			}))
		}
		assert.Equal(w, 5, w.amountOfLine(1))
	})
}

func TestReportOnlyDoesNotStartTheSnapshotEarly(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		tx := w.begin(w.pool(applock.ReportOnly()))
		w.wroteRows(1, tx.Model(&line{ID: 1}).Update("amount", 11))
		w.wroteRows(1, w.rival.Model(&line{ID: 3}).Update("amount", 31))
		var l line
		require.NoError(w, tx.Take(&l, 3).Error)
		assert.Equal(w, 31, l.Amount, "in plain GORM this is the transaction's first read")
	}, servers...)
}

func TestReportOnlyCoversOnlyItsModels(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		db, events := w.recordedPool(applock.ReportOnly(&line{}, stock{}))
		w.wroteRows(1, db.Delete(&line{ID: 1}))
		assert.Equal(w, "invoice:1", reportedNames(w.onlyReport(events)))
		w.wroteRows(1, db.Where("shop = 2").Delete(&stock{}))
		assert.Equal(w, "stock:2:B", reportedNames(w.onlyReport(events)))

		w.wroteRows(1, db.Model(invoiceNo(2)).Update("status", "paid"))
		assert.Equal(w, []string{"invoice:2"}, events.granted())
		w.createCounter()
		require.NoError(w, increment(db))
		assert.Empty(w, events.of(applock.EventReport))
	})
}

func TestExplicitLocksBindUnderReportOnly(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		db := w.pool(applock.ReportOnly(), noWait)
		w.hold(w.rival, "invoice:1")
		assert.ErrorIs(w, applock.WithAppLock(db, "invoice:1", w.mustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, applock.WithRecordLock(db, &line{ID: 1}, w.mustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, applock.LockInBatches(db.Where("id = 1"), &[]line{}, 5, w.mustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, db.Scopes(applock.Lock("invoice:1")).Delete(&line{ID: 3}).Error, applock.ErrTimeout)
		if w.Engine != testdb.SQLite {
			w.wroteRows(1, db.Scopes(applock.Lock("other")).Delete(&line{ID: 1}))
		}
	})
}

func TestLockingReadTakesNoNameUnderReportOnly(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		w.hold(w.rival, "invoice:1")
		assert.NoError(w, readForUpdate(w.begin(w.pool(applock.ReportOnly(), noWait)), "").First(&line{}, 1).Error)
	}, rowLockers...)
}
