package model_test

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
	"github.com/gorm-applock/applock/internal/tests/world"
)

func reportedNames(e applock.Event) string {
	var names []string
	for _, claim := range e.Locks {
		names = append(names, claim.Resource)
	}
	return strings.Join(names, " ")
}

// onlyReport returns the one event since the last call, which must be a report.
func onlyReport(w *world.World, events *world.Recorder) applock.Event {
	w.Helper()
	defer events.Reset()
	assert.Empty(w, events.Of(applock.EventWait))
	reports := events.Of(applock.EventReport)
	require.Len(w, reports, 1)
	return reports[0]
}

func TestReportOnlySendsTheWritesOfPlainGORM(t *testing.T) {
	world.Each(t, func(w *world.World) {
		if w.Engine != testdb.SQLite {
			world.NeedsFull(w.T)
		}
		w.CreateModels()
		log, events := newStatementLog(), &world.Recorder{}
		config := &gorm.Config{Logger: log, NowFunc: func() time.Time { return time.Date(2026, 1, 31, 0, 0, 0, 0, time.UTC) }}
		plain, reporting := w.Open(w, config), w.Configured(config, applock.ReportOnly(), applock.Observe(events))
		for _, f := range forms {
			w.Sub(f.name, func(w *world.World) {
				needsForm(w, f)
				w.Seed()
				want := f.write(plain)
				writes, contents := log.takeWrites(), w.Contents()

				w.Seed()
				events.Reset()
				got := f.write(reporting)
				assert.Equal(w, writes, log.takeWrites())
				assert.Equal(w, fmt.Sprint(want.RowsAffected, want.Error), fmt.Sprint(got.RowsAffected, got.Error))
				assert.Equal(w, contents, w.Contents())
				assert.Empty(w, events.Of(applock.EventWait))
			})
		}
	})
}

func TestReportOnlyReportsEachWriteAndWaitsForNone(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db, events := recordedPool(w, applock.ReportOnly(), world.NoWait)
		for _, f := range []form{
			{"create", "invoice:3", func(db *gorm.DB) *gorm.DB { return db.Create(&world.Line{ID: 9, InvoiceID: world.Ptr(3), Amount: 0}) }},
			{"create with no name", "", func(db *gorm.DB) *gorm.DB { return db.Create(&world.Line{ID: 9}) }},
			{"key from a hook", "account:" + world.HookedAccount.String(), func(db *gorm.DB) *gorm.DB { return db.Create(&world.Account{}) }},
			{"move", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Save(&world.Line{ID: 1, InvoiceID: world.Ptr(2), Amount: 0}) }},
			{"update", "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Model(&world.Line{}).Where("amount > 0").Update("amount", 0) }},
			{"delete", "invoice:2", func(db *gorm.DB) *gorm.DB { return db.Delete(&world.Line{}, 3) }},
			{"soft delete", "invoice:1", func(db *gorm.DB) *gorm.DB { return db.Delete(world.InvoiceNo(1)) }},
		} {
			w.Sub(f.name, func(w *world.World) {
				for _, inTransaction := range []bool{false, true} {
					w.Seed()
					release := func() {}
					if w.Engine != testdb.SQLite && f.locks != "" {
						release = w.Hold(w.Rival, strings.Fields(f.locks)[0])
					}
					if inTransaction {
						require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return f.write(tx).Error }))
					} else {
						require.NoError(w, f.write(db).Error)
					}
					release()
					report := onlyReport(w, events)
					assert.Equal(w, f.locks, reportedNames(report))
					assert.NoError(w, report.Err)
				}
			})
		}
		wroteRows(w, 1, db.Create(&world.Payment{ID: 9, TenantID: world.Tenant(7), InvoiceID: 1}))
		assert.Equal(w, []applock.Claim{{Resource: "invoice:1", Mode: applock.Exclusive}, {Resource: "tenant:7", Mode: applock.Shared}}, onlyReport(w, events).Locks)
	})
}

func TestReportOnlyReportsARefusalAndWrites(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db, events := recordedPool(w, applock.ReportOnly(), applock.MaxLocks(1))
		wroteRows(w, 4, db.Model(&world.Line{}).Where("amount > 0").Update("amount", 1))
		assert.ErrorIs(w, onlyReport(w, events).Err, applock.ErrTooManyLocks)
		wroteRows(w, 1, db.Model(&world.Line{ID: 1}).Update("invoice_id", gorm.Expr("invoice_id + 1")))
		assert.ErrorIs(w, onlyReport(w, events).Err, applock.ErrUnsupported)
	})
}

func TestReportOnlyLookupThatFailsHarmsNoTransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		// The template's column has yet to be added.
		require.NoError(w, w.Rival.Exec("CREATE TABLE ? (id int PRIMARY KEY, amount int)", clause.Table{Name: "lines"}).Error)
		require.NoError(w, w.Rival.Exec("INSERT INTO ? VALUES (1, 0)", clause.Table{Name: "lines"}).Error)
		db, events := recordedPool(w, applock.ReportOnly())
		write := func(db *gorm.DB) {
			wroteRows(w, 1, db.Model(&world.Line{}).Where("id = 1").Update("amount", gorm.Expr("amount + 1")))
			assert.Error(w, onlyReport(w, events).Err)
		}
		write(db)
		for _, connections := range []int{0, 1} {
			world.SQLDB(w, db).SetMaxOpenConns(connections)
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
				write(tx)
				write(tx)
				return nil
			}))
		}
		assert.Equal(w, 5, amountOfLine(w, 1))
	})
}

func TestReportOnlyDoesNotStartTheSnapshotEarly(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		tx := w.Begin(w.Pool(applock.ReportOnly()))
		wroteRows(w, 1, tx.Model(&world.Line{ID: 1}).Update("amount", 11))
		wroteRows(w, 1, w.Rival.Model(&world.Line{ID: 3}).Update("amount", 31))
		var l world.Line
		require.NoError(w, tx.Take(&l, 3).Error)
		assert.Equal(w, 31, l.Amount, "in plain GORM this is the transaction's first read")
	}, world.Servers...)
}

func TestReportOnlyCoversOnlyItsModels(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db, events := recordedPool(w, applock.ReportOnly(&world.Line{}, world.Stock{}))
		wroteRows(w, 1, db.Delete(&world.Line{ID: 1}))
		assert.Equal(w, "invoice:1", reportedNames(onlyReport(w, events)))
		wroteRows(w, 1, db.Where("shop = 2").Delete(&world.Stock{}))
		assert.Equal(w, "stock:2:B", reportedNames(onlyReport(w, events)))

		wroteRows(w, 1, db.Model(world.InvoiceNo(2)).Update("status", "paid"))
		assert.Equal(w, []string{"invoice:2"}, events.Granted())
		w.CreateCounter()
		require.NoError(w, world.Increment(db))
		assert.Empty(w, events.Of(applock.EventReport))
	})
}

func TestExplicitLocksBindUnderReportOnly(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db := w.Pool(applock.ReportOnly(), world.NoWait)
		w.Hold(w.Rival, "invoice:1")
		assert.ErrorIs(w, applock.WithAppLock(db, "invoice:1", w.MustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, applock.WithRecordLock(db, &world.Line{ID: 1}, w.MustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, applock.LockInBatches(db.Where("id = 1"), &[]world.Line{}, 5, w.MustNotRun), applock.ErrTimeout)
		assert.ErrorIs(w, db.Scopes(applock.Lock("invoice:1")).Delete(&world.Line{ID: 3}).Error, applock.ErrTimeout)
		if w.Engine != testdb.SQLite {
			wroteRows(w, 1, db.Scopes(applock.Lock("other")).Delete(&world.Line{ID: 1}))
		}
	})
}

func TestLockingReadTakesNoNameUnderReportOnly(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		w.Hold(w.Rival, "invoice:1")
		assert.NoError(w, readForUpdate(w.Begin(w.Pool(applock.ReportOnly(), world.NoWait)), "").First(&world.Line{}, 1).Error)
	}, rowLockers...)
}
