package gormx

import (
	"maps"
	"sync"

	"gorm.io/gorm"
)

// defaults has the open transactions that GORM began around a write, each with that write. The
// handle of a hook or an association shares nothing with the write but its transaction. A
// sync.Map would cost every write an allocation.
var defaults = struct {
	sync.Mutex
	begunBy map[gorm.Tx]*gorm.Statement
	// sweepAt is the size at which to drop those whose writes panicked, and so never ended them.
	sweepAt int
}{begunBy: map[gorm.Tx]*gorm.Statement{}}

// NoteDefaultTransaction wraps [BeginCallback], for [IsDefaultTransaction].
func NoteDefaultTransaction(begin Callback) Callback {
	return func(db *gorm.DB) {
		joined := InTransaction(db)
		if begin(db); joined {
			return
		}
		tx, ok := txOf(db)
		if !ok {
			return
		}
		defaults.Lock()
		defer defaults.Unlock()
		if len(defaults.begunBy) >= defaults.sweepAt {
			maps.DeleteFunc(defaults.begunBy, func(tx gorm.Tx, _ *gorm.Statement) bool { return CheckTx(tx) != nil })
			defaults.sweepAt = 2*len(defaults.begunBy) + 256
		}
		defaults.begunBy[tx] = db.Statement
	}
}

// IsDefaultTransaction reports whether GORM began tx around a write, and will end it in [CommitCallback].
func IsDefaultTransaction(tx gorm.Tx) bool {
	defaults.Lock()
	defer defaults.Unlock()
	return defaults.begunBy[tx] != nil
}

// ForgetDefaultTransaction reports whether db's own statement began its transaction. Call it
// before [CommitCallback].
func ForgetDefaultTransaction(db *gorm.DB) (began bool) {
	tx, ok := txOf(db)
	if !ok {
		return false
	}
	defaults.Lock()
	defer defaults.Unlock()
	if began = defaults.begunBy[tx] == db.Statement; began {
		delete(defaults.begunBy, tx)
	}
	return began
}

func txOf(db *gorm.DB) (gorm.Tx, bool) {
	pool, _ := Unwrap(db.Statement.ConnPool)
	tx, ok := pool.(gorm.Tx)
	return tx, ok
}
