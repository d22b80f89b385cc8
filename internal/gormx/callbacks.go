package gormx

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/lock"
)

// Callback is a step of a statement.
type Callback = func(*gorm.DB)

// The callbacks around GORM's default transaction. With SkipDefaultTransaction they do not exist.
const (
	BeginCallback  = "gorm:begin_transaction"
	CommitCallback = "gorm:commit_or_rollback_transaction"
)

// Chain is one of GORM's callback processors, whose types are not exported.
type Chain[R Registrar] interface {
	Registrar
	Get(name string) Callback
	Replace(name string, fn Callback) error
	Before(name string) R
}

// Registrar adds a callback.
type Registrar interface {
	Register(name string, fn Callback) error
}

// Wrap replaces a callback with a wrapper around it. A chain has no defer, so only a wrapper can
// clean up after a hook that panics, and only a wrapper is sure to run right before the SQL.
func Wrap[R Registrar](c Chain[R], name string, wrapper func(next Callback) Callback) error {
	next := c.Get(name)
	if next == nil {
		return fmt.Errorf("%w: GORM's callback %s is missing", lock.ErrUnsupported, name)
	}
	return c.Replace(name, wrapper(next))
}

// InDefaultTransaction reports whether GORM itself began a transaction for db's statement.
func InDefaultTransaction(db *gorm.DB) bool {
	_, began := db.InstanceGet("gorm:started_transaction")
	return began
}
