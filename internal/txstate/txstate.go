// Package txstate keeps the one record of each open transaction.
package txstate

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
)

// Send runs a statement that goes straight to pool, as the plugin's callbacks would: not after a
// known rollback, and with its failure noted.
func Send(pool gorm.ConnPool, statement func() error) error { return gormx.Guarded(pool, statement) }
