package model_test

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestReportOnlyForetellsWhatCouldDeadlock(t *testing.T) {
	type step func(*gorm.DB) error
	invoice := func(id uint) step {
		return func(tx *gorm.DB) error { return tx.Model(world.InvoiceNo(id)).Update("status", "paid").Error }
	}
	acquire := func(name string) step { return func(tx *gorm.DB) error { return applock.Acquire(tx, []string{name}) } }
	exec := func(tx *gorm.DB) error { return tx.Exec("UPDATE stocks SET units = 0").Error }
	nested := func(tx *gorm.DB) error { return tx.Transaction(world.Nothing) }
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db, events := recordedPool(w, applock.ReportOnly())
		for name, c := range map[string]struct {
			steps [3]step
			want  string
		}{
			"in order":           {[3]step{invoice(1), invoice(2), invoice(1)}, ""},
			"Exec last":          {[3]step{invoice(1), exec, invoice(1)}, ""},
			"a savepoint first":  {[3]step{nested, invoice(1), invoice(2)}, ""},
			"the remedy":         {[3]step{acquire("invoice:1"), exec, invoice(1)}, ""},
			"out of order":       {[3]step{invoice(2), invoice(1), invoice(1)}, `lock "invoice:1" after "invoice:2"`},
			"after Exec":         {[3]step{exec, invoice(1), invoice(1)}, `wait for "invoice:1"`},
			"after a real lock":  {[3]step{acquire("job"), invoice(1), invoice(1)}, `"invoice:1" out of order`},
			"before a real lock": {[3]step{invoice(1), acquire("account:1"), invoice(1)}, `lock "account:1" after "invoice:1"`},
		} {
			events.Reset()
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return cmp.Or(c.steps[0](tx), c.steps[1](tx), c.steps[2](tx)) }))
			warnings := events.Of(applock.EventOrder)
			if c.want == "" {
				assert.Empty(w, warnings, name)
			} else if assert.Len(w, warnings, 1, name) {
				assert.ErrorIs(w, warnings[0].Err, applock.ErrLockOrder)
				assert.Regexp(w, `forecast_test.go:\d+ would .*`+c.want+`.* at \S*forecast_test.go:\d+.*WithAppLocks`, warnings[0].Err.Error())
			}
		}
	})
}

// lineAmount is a second struct on the table of a model with locks.
type lineAmount struct{ ID, Amount int }

func (lineAmount) TableName() string { return "lines" }

func TestReportOnlyReportsAWriteThatBypassesItsModel(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db, events := recordedPool(w, applock.ReportOnly())
		require.NoError(w, applock.Check(db, &world.Line{}))
		for _, bypass := range []*gorm.DB{db.Model(&lineAmount{}), db.Table("lines")} {
			wroteRows(w, 1, bypass.Where("id = 1").Update("amount", 1))
			assert.ErrorContains(w, onlyReport(w, events).Err, "not through Line")
		}
		wroteRows(w, 1, db.WithContext(applock.SkipModelLocks(w.Context())).Delete(&lineAmount{ID: 1}))
		assert.Empty(w, events.Of(applock.EventReport))
	}, testdb.SQLite)
}
