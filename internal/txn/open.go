package txn

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
)

// RequireOpen asks the server whether db's transaction is still open. If not, it makes every later
// statement and the commit fail.
func RequireOpen(db *gorm.DB) error { return gormx.RequireOpen(db) }
