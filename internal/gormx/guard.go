package gormx

import (
	"sync"

	"gorm.io/gorm"
)

// Guard keeps statements out of a transaction that the server has rolled back.
type Guard interface {
	// Verify returns why the transaction cannot go on, if it cannot.
	Verify() error
	// Send runs a statement while no other runs, and notes its failure before the next.
	Send(statement func() error) error
	// Abort rolls the transaction back.
	Abort(cause error)
}

// guards maps a gorm.Tx to its Guard, as GORM has no place for what belongs to a transaction.
var guards sync.Map

// Attach makes g the guard of tx, unless it has one. It returns the guard that tx has.
func Attach(tx gorm.Tx, g Guard) Guard {
	first, _ := guards.LoadOrStore(tx, g)
	return first.(Guard)
}

// Detach forgets tx.
func Detach(tx gorm.Tx) { guards.Delete(tx) }

// GuardOf returns the guard of the transaction that pool is, or nil. A transaction may be its own.
func GuardOf(pool gorm.ConnPool) Guard {
	pool, _ = Unwrap(pool)
	tx, ok := pool.(gorm.Tx)
	if !ok {
		return nil
	}
	if known, ok := guards.Load(tx); ok {
		return known.(Guard)
	}
	own, _ := tx.(Guard)
	return own
}
