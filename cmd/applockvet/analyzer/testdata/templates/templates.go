package templates

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

type Owner struct{ TenantID int }

type Line struct {
	gorm.Model
	InvoiceID int
	Code      string `gorm:"column:SKU"`
	Owner     Owner  `gorm:"embedded;embeddedPrefix:owner_"`
	Cached    int    `gorm:"-"`
	hidden    int
}

const byOrder = "order:{OrderID}"

func (*Line) AppLocks() []applock.Template {
	return []applock.Template{
		{Name: "lines"},
		{Name: "line:{ID}:{id}:{InvoiceID}:{invoice_id}:{Code}:{SKU}:{TenantID}:{owner_tenant_id}"},
		{Name: "invoice:{InvoiceId}"}, // want `names no field of Line: {InvoiceId}`
		{byOrder, applock.Shared},     // want `names no field of Line: {OrderID}`
		{Name: "cached:{Cached}"},     // want `names no field`
		{Name: "hidden:{hidden}"},     // want `names no field`
		{Name: "invoice-{InvoiceID}"}, // want `stray brace`
		{Name: "line:{legacy}"},       //applock:ignore the naming strategy gives this column
	}
}

// PerTenant declares the lock for the models that embed it.
type PerTenant struct{}

func (PerTenant) AppLocks() []applock.Template {
	return []applock.Template{{Name: "tenant:{TenantID}"}}
}

type Account struct {
	PerTenant
	TenantID int
}

// PerShop is embedded only by models of other packages.
type PerShop struct{}

func (PerShop) AppLocks() []applock.Template { return []applock.Template{{Name: "shop:{ShopID}"}} }
