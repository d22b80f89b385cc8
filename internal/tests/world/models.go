package world

import (
	"database/sql"
	"fmt"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// Invoice has a trusted key, and a soft delete.
type Invoice struct {
	gorm.Model
	Status string
	Lines  []Line `gorm:"constraint:-"`
}

// AppLocks names the row's locks.
func (Invoice) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{ID}"}} }

// Line locks its parent, through a pointer.
type Line struct {
	ID        int `gorm:"primaryKey;autoIncrement:false"`
	InvoiceID *int
	Amount    int
}

// AppLocks names the row's locks.
func (Line) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{InvoiceID}"}} }

// BeforeSave calls the hook of WithHook.
func (*Line) BeforeSave(tx *gorm.DB) error { return callHook("before", tx) }

// AfterSave calls the hook of WithHook.
func (*Line) AfterSave(tx *gorm.DB) error { return callHook("after", tx) }

// BeforeDelete calls the hook of WithHook.
func (*Line) BeforeDelete(tx *gorm.DB) error { return callHook("before", tx) }

// AfterDelete calls the hook of WithHook.
func (*Line) AfterDelete(tx *gorm.DB) error { return callHook("after", tx) }

// Payment belongs to its parent, under a renamed column, and shares its tenant's name.
type Payment struct {
	ID        int `gorm:"primaryKey;autoIncrement:false"`
	TenantID  sql.NullInt64
	InvoiceID uint     `gorm:"column:bill"`
	Invoice   *Invoice `gorm:"constraint:-"`
	Reference *string  `gorm:"size:20;index:,unique,where:reference IS NOT NULL"`
}

// AppLocks names the row's locks.
func (Payment) AppLocks() []applock.Template {
	return []applock.Template{{Name: "invoice:{InvoiceID}"}, {Name: "tenant:{TenantID}", Mode: applock.Shared}}
}

// Account gets its UUID in a hook.
type Account struct {
	ID      uuid.UUID `gorm:"primaryKey;type:char(36)"`
	Balance int
}

// The ID of the seeded account, and the one that the hook gives.
var (
	FirstAccount  = uuid.MustParse("aaaaaaaa-0000-4000-8000-000000000001")
	HookedAccount = uuid.MustParse("bbbbbbbb-0000-4000-8000-000000000002")
)

// AppLocks names the row's locks.
func (*Account) AppLocks() []applock.Template { return []applock.Template{{Name: "account:{ID}"}} }

// BeforeCreate gives an ID to an account that has none.
func (a *Account) BeforeCreate(*gorm.DB) error {
	if a.ID == uuid.Nil {
		a.ID = HookedAccount
	}
	return nil
}

// Stock has a composite key, half of it text.
type Stock struct {
	Shop  int    `gorm:"primaryKey;autoIncrement:false"`
	Code  string `gorm:"primaryKey;size:20"`
	Units int
}

// AppLocks names the row's locks.
func (Stock) AppLocks() []applock.Template { return []applock.Template{{Name: "stock:{Shop}:{Code}"}} }

// Models are the tables of CreateModels.
var Models = []any{&Invoice{}, &Line{}, &Payment{}, &Account{}, &Stock{}}

// Tenant is a payment's TenantID.
func Tenant(id int64) sql.NullInt64 { return sql.NullInt64{Int64: id, Valid: true} }

// InvoiceNo is an invoice with only its key set.
func InvoiceNo(id uint) *Invoice { return &Invoice{Model: gorm.Model{ID: id}} }

// Unlocked is the rival, without model locks.
func (w *World) Unlocked() *gorm.DB { return w.Rival.WithContext(applock.SkipModelLocks(w.Context())) }

// CreateModels creates and seeds the tables of Models.
func (w *World) CreateModels() {
	require.NoError(w, w.Rival.Migrator().CreateTable(Models...))
	w.Seed()
}

// Seed leaves invoices 1 to 3, and 4 deleted; lines 1 and 2 on invoice 1, 3 on 2, and 4 on none.
func (w *World) Seed() {
	require.NoError(w, w.Unlocked().Transaction(func(tx *gorm.DB) error {
		for _, m := range Models {
			require.NoError(w, tx.Unscoped().Where("1 = 1").Delete(m).Error)
		}
		for _, rows := range []any{
			[]*Invoice{InvoiceNo(1), InvoiceNo(2), InvoiceNo(3), InvoiceNo(4)},
			[]Line{{1, Ptr(1), 10}, {2, Ptr(1), 20}, {3, Ptr(2), 30}, {4, nil, 40}},
			&Payment{ID: 1, TenantID: Tenant(7), InvoiceID: 1, Reference: Ptr("first")},
			&Account{ID: FirstAccount},
			[]Stock{{1, "A:1", 5}, {2, "B", 5}},
		} {
			require.NoError(w, tx.Create(rows).Error)
		}
		return tx.Delete(InvoiceNo(4)).Error
	}))
}

// Contents is every table as text, without its times.
func (w *World) Contents() (all []string) {
	for _, query := range []string{
		"SELECT id, status, CASE WHEN deleted_at IS NULL THEN 0 ELSE 1 END AS deleted FROM invoices ORDER BY id",
		"SELECT * FROM " + w.Rival.Statement.Quote("lines") + " ORDER BY id", "SELECT * FROM payments ORDER BY id",
		"SELECT * FROM accounts ORDER BY id", "SELECT * FROM stocks ORDER BY shop, code",
	} {
		rows, err := SQLDB(w, w.Rival).Query(query)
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
