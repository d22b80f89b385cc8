package model

import (
	"context"
	"database/sql"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/utils/tests"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

type values = map[string]any

// planOf reads a write as the first callback does, on a dialect that has no database.
func planOf(t *testing.T, template string, kind Kind, write func(*gorm.DB) *gorm.DB) (p *Plan, err error) {
	db, openErr := gorm.Open(tests.DummyDialector{}, &gorm.Config{DryRun: true, SkipDefaultTransaction: true, Logger: logger.Discard})
	require.NoError(t, openErr)
	read := func(db *gorm.DB) {
		m, parseErr := Parse(db.Statement.Schema, []Template{{Name: template}})
		require.NoError(t, parseErr)
		p, err = m.PlanEarly(db.Statement, kind, func(func(context.Context, engine.RowReader, engine.Conn) error) error { return nil })
	}
	require.NoError(t, errors.Join(
		db.Callback().Create().Before("*").Register("plan", read),
		db.Callback().Update().Before("*").Register("plan", read),
		db.Callback().Delete().Before("*").Register("plan", read)))
	write(db)
	require.True(t, p != nil || err != nil, "the callback ran")
	return p, err
}

// A name is trusted only if no other row can meet the statement's conditions.
func TestOnlyConditionsThatPinTheKeySpareTheRead(t *testing.T) {
	key := values{"id": 1}
	for name, c := range map[string]struct {
		where   func(*gorm.DB) *gorm.DB
		trusted string
	}{
		"key":            {func(db *gorm.DB) *gorm.DB { return db.Where(key) }, "line:1"},
		"key as text":    {func(db *gorm.DB) *gorm.DB { return db.Where(values{"id": "01"}) }, "line:1"},
		"list of keys":   {func(db *gorm.DB) *gorm.DB { return db.Where([]int{9, 10, 9}) }, "line:10 line:9"},
		"record":         {func(db *gorm.DB) *gorm.DB { return db.Model(&line{ID: 2}).Where([]int{1, 2, 3}) }, "line:2"},
		"AND":            {func(db *gorm.DB) *gorm.DB { return db.Where(key).Where("color = ? AND origin = 1", "or") }, "line:1"},
		"NOT of another": {func(db *gorm.DB) *gorm.DB { return db.Where(key).Not(values{"code": "a"}) }, "line:1"},
		"NOT of the key": {func(db *gorm.DB) *gorm.DB { return db.Not(key) }, ""},
		"key in SQL":     {func(db *gorm.DB) *gorm.DB { return db.Where("id = ?", 1) }, ""},
		"other column":   {func(db *gorm.DB) *gorm.DB { return db.Where(values{"invoice_id": 1}) }, ""},
		"other table": {func(db *gorm.DB) *gorm.DB {
			return db.Where(clause.Eq{Column: clause.Column{Table: "t", Name: "id"}, Value: 1})
		}, ""},
		"NULL key":          {func(db *gorm.DB) *gorm.DB { return db.Where(values{"id": nil}) }, ""},
		"fraction":          {func(db *gorm.DB) *gorm.DB { return db.Where(values{"id": 1.5}) }, ""},
		"expression":        {func(db *gorm.DB) *gorm.DB { return db.Where(values{"id": gorm.Expr("1 + 1")}) }, ""},
		"Or":                {func(db *gorm.DB) *gorm.DB { return db.Where(key).Or("code = 'a'") }, ""},
		"OR with no spaces": {func(db *gorm.DB) *gorm.DB { return db.Where(key).Where("(a = 1)or(b = 1)") }, ""},
		"XOR":               {func(db *gorm.DB) *gorm.DB { return db.Where(key).Where("a = 1 XOR b = 1") }, ""},
		"pipes":             {func(db *gorm.DB) *gorm.DB { return db.Where(key).Where("a = 1 || b = 1") }, ""},
		"comment":           {func(db *gorm.DB) *gorm.DB { return db.Where("a = 1 -- why").Where(key) }, ""},
		"OR in an argument": {func(db *gorm.DB) *gorm.DB { return db.Where(key).Where("a = ?", gorm.Expr("1 OR b = 1")) }, ""},
		"OR in a named one": {func(db *gorm.DB) *gorm.DB { return db.Where(key).Where("a = @a", sql.Named("a", gorm.Expr("1 OR b"))) }, ""},
	} {
		p, err := planOf(t, "line:{ID}", Update, func(db *gorm.DB) *gorm.DB { return c.where(db.Model(&line{})).Update("code", "x") })
		require.NoError(t, err, name)
		assert.Equal(t, c.trusted == "", p.NeedsRead(), name)
		assert.Equal(t, c.trusted, names(p.Locks(p.Presumed)), name)
	}
}

func TestRecordsWordForANameIsOnlyAGuess(t *testing.T) {
	p, err := planOf(t, "invoice:{InvoiceID}", Delete, func(db *gorm.DB) *gorm.DB { return db.Delete(&line{ID: 1, InvoiceID: ptr(7)}) })
	require.NoError(t, err)
	assert.Equal(t, "invoice:7", names(p.Locks(p.Presumed)))
	assert.True(t, p.NeedsRead())
	assert.False(t, p.NamesAreCertain())
}

func TestUpdateLocksTheOldNameAndTheNew(t *testing.T) {
	for name, c := range map[string]struct {
		update func(*gorm.DB) *gorm.DB
		want   string
	}{
		"other column": {func(db *gorm.DB) *gorm.DB { return db.Update("code", "x") }, "invoice:7"},
		"column":       {func(db *gorm.DB) *gorm.DB { return db.Update("invoice_id", 8) }, "invoice:7 invoice:8"},
		"field":        {func(db *gorm.DB) *gorm.DB { return db.Updates(values{"InvoiceID": "8"}) }, "invoice:7 invoice:8"},
		"quoted":       {func(db *gorm.DB) *gorm.DB { return db.Update("`INVOICE_ID`", 8.0) }, "invoice:7 invoice:8"},
		"struct":       {func(db *gorm.DB) *gorm.DB { return db.Updates(line{InvoiceID: ptr(8)}) }, "invoice:7 invoice:8"},
		"omitted":      {func(db *gorm.DB) *gorm.DB { return db.Omit("InvoiceID").Updates(line{InvoiceID: ptr(8)}) }, "invoice:7"},
		"not selected": {func(db *gorm.DB) *gorm.DB { return db.Select("Code").Updates(values{"invoice_id": 8}) }, "invoice:7"},
		"NULL":         {func(db *gorm.DB) *gorm.DB { return db.Update("invoice_id", nil) }, "invoice:7"},
	} {
		p, err := planOf(t, "invoice:{InvoiceID}", Update, func(db *gorm.DB) *gorm.DB { return c.update(db.Model(&line{ID: 1})) })
		require.NoError(t, err, name)
		stored, err := p.model.RowsOf(t.Context(), &line{ID: 1, InvoiceID: ptr(7)})
		require.NoError(t, err)
		assert.Equal(t, c.want, names(p.Locks(stored)), name)
	}
}

func TestUpdateToAnUnknownNameIsRefused(t *testing.T) {
	for _, given := range []any{gorm.Expr("invoice_id + 1"), clause.Column{Name: "id"}, "seven", 1.5, true} {
		_, err := planOf(t, "invoice:{InvoiceID}", Update, func(db *gorm.DB) *gorm.DB { return db.Model(&line{ID: 1}).Update("invoice_id", given) })
		assert.ErrorIs(t, err, lock.ErrUnsupported, "%v", given)
		assert.ErrorContains(t, err, "line.InvoiceID")
	}
}

func TestCreateReadsTheTableOnlyForAnUpsert(t *testing.T) {
	for _, upsert := range []bool{false, true} {
		p, err := planOf(t, "invoice:{InvoiceID}", Create, func(db *gorm.DB) *gorm.DB {
			if upsert {
				db = db.Clauses(clause.OnConflict{UpdateAll: true})
			}
			return db.Create([]line{{ID: 1, InvoiceID: ptr(8)}, {ID: 2, InvoiceID: ptr(7)}, {ID: 3, InvoiceID: ptr(8)}})
		})
		require.NoError(t, err)
		assert.Equal(t, "invoice:7 invoice:8", names(p.Locks(nil)))
		assert.Equal(t, upsert, p.NeedsRead())
	}
}
