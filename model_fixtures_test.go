package applock_test

import (
	"database/sql"
	"fmt"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// invoice has a trusted key, and a soft delete.
type invoice struct {
	gorm.Model
	Status string
	Lines  []line `gorm:"constraint:-"`
}

func (invoice) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{ID}"}} }

// line locks its parent, through a pointer.
type line struct {
	ID        int `gorm:"primaryKey;autoIncrement:false"`
	InvoiceID *int
	Amount    int
}

func (line) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{InvoiceID}"}} }

func (*line) BeforeSave(tx *gorm.DB) error   { return callHook("before", tx) }
func (*line) AfterSave(tx *gorm.DB) error    { return callHook("after", tx) }
func (*line) BeforeDelete(tx *gorm.DB) error { return callHook("before", tx) }
func (*line) AfterDelete(tx *gorm.DB) error  { return callHook("after", tx) }

// payment belongs to its parent, under a renamed column, and shares its tenant's name.
type payment struct {
	ID        int `gorm:"primaryKey;autoIncrement:false"`
	TenantID  sql.NullInt64
	InvoiceID uint     `gorm:"column:bill"`
	Invoice   *invoice `gorm:"constraint:-"`
	Reference *string  `gorm:"size:20;index:,unique,where:reference IS NOT NULL"`
}

func (payment) AppLocks() []applock.Template {
	return []applock.Template{{Name: "invoice:{InvoiceID}"}, {Name: "tenant:{TenantID}", Mode: applock.Shared}}
}

// account gets its UUID in a hook.
type account struct {
	ID      uuid.UUID `gorm:"primaryKey;type:char(36)"`
	Balance int
}

var firstAccount, hookedAccount = uuid.MustParse("aaaaaaaa-0000-4000-8000-000000000001"), uuid.MustParse("bbbbbbbb-0000-4000-8000-000000000002")

func (*account) AppLocks() []applock.Template { return []applock.Template{{Name: "account:{ID}"}} }

func (a *account) BeforeCreate(*gorm.DB) error {
	if a.ID == uuid.Nil {
		a.ID = hookedAccount
	}
	return nil
}

// stock has a composite key, half of it text.
type stock struct {
	Shop  int    `gorm:"primaryKey;autoIncrement:false"`
	Code  string `gorm:"primaryKey;size:20"`
	Units int
}

func (stock) AppLocks() []applock.Template { return []applock.Template{{Name: "stock:{Shop}:{Code}"}} }

var models = []any{&invoice{}, &line{}, &payment{}, &account{}, &stock{}}

func tenant(id int64) sql.NullInt64 { return sql.NullInt64{Int64: id, Valid: true} }

func invoiceNo(id uint) *invoice { return &invoice{Model: gorm.Model{ID: id}} }

func (w *world) unlocked() *gorm.DB { return w.rival.WithContext(applock.SkipModelLocks(w.Context())) }

func (w *world) createModels() {
	require.NoError(w, w.rival.Migrator().CreateTable(models...))
	w.seed()
}

// seed leaves invoices 1 to 3, and 4 deleted; lines 1 and 2 on invoice 1, 3 on 2, and 4 on none.
func (w *world) seed() {
	require.NoError(w, w.unlocked().Transaction(func(tx *gorm.DB) error {
		for _, m := range models {
			require.NoError(w, tx.Unscoped().Where("1 = 1").Delete(m).Error)
		}
		for _, rows := range []any{
			[]*invoice{invoiceNo(1), invoiceNo(2), invoiceNo(3), invoiceNo(4)},
			[]line{{1, ptr(1), 10}, {2, ptr(1), 20}, {3, ptr(2), 30}, {4, nil, 40}},
			&payment{ID: 1, TenantID: tenant(7), InvoiceID: 1, Reference: ptr("first")},
			&account{ID: firstAccount},
			[]stock{{1, "A:1", 5}, {2, "B", 5}},
		} {
			require.NoError(w, tx.Create(rows).Error)
		}
		return tx.Delete(invoiceNo(4)).Error
	}))
}

// contents is every table as text, without its times.
func (w *world) contents() (all []string) {
	for _, query := range []string{
		"SELECT id, status, CASE WHEN deleted_at IS NULL THEN 0 ELSE 1 END AS deleted FROM invoices ORDER BY id",
		"SELECT * FROM " + w.rival.Statement.Quote("lines") + " ORDER BY id", "SELECT * FROM payments ORDER BY id",
		"SELECT * FROM accounts ORDER BY id", "SELECT * FROM stocks ORDER BY shop, code",
	} {
		rows, err := sqlDB(w, w.rival).Query(query)
		require.NoError(w, err)
		columns, _ := rows.Columns()
		for rows.Next() {
			row, dest := make([]sql.NullString, len(columns)), make([]any, len(columns))
			for i := range row {
				dest[i] = &row[i]
			}
			require.NoError(w, rows.Scan(dest...))
			all = append(all, fmt.Sprint(row))
		}
		require.NoError(w, rows.Err())
		require.NoError(w, rows.Close())
	}
	return all
}
