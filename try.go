package applock

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txn"
)

// TryWithAppLock runs fn as [WithAppLock] does, but returns (false, nil) if somebody else holds
// resource. It does not wait, unless opts has a [Timeout], and [Retry] does not repeat a request
// that found the name busy.
//
// ran says whether fn was called. Every other failure is an error, also a timeout that comes from
// fn, a full pool or a server that does not answer.
func TryWithAppLock(db *gorm.DB, resource string, fn func(tx *gorm.DB) error, opts ...Option) (ran bool, err error) {
	c, err := newCall(db, []string{resource}, opts, callKind{try: true})
	if err != nil {
		return false, err
	} else if fn == nil {
		return false, errNilFunc
	}
	return tryRun(c.Attempt, c.db, func(tx *gorm.DB, _ []lock.Lock) error { return fn(tx) })
}

// tryRun runs fn under the attempt's locks, unless they are busy.
func tryRun(a *acquire.Attempt, db *gorm.DB, fn txn.Func) (ran bool, err error) {
	if db.DryRun {
		return true, fn(db, a.Taken(engine.Answer{}))
	}
	last, err := txn.Run(a, db, txn.Enter, func(tx *gorm.DB, taken []lock.Lock) error {
		ran = true
		return fn(tx, taken)
	})
	if last.Busy && !ran {
		return false, nil
	}
	return ran, err
}

// TryWithAppLock runs fn under the lock on resource, or skips it if the name is busy. See [TryWithAppLock].
func (db *DB) TryWithAppLock(resource string, fn func(tx *gorm.DB) error, opts ...Option) (ran bool, err error) {
	return TryWithAppLock(db.gormDB, resource, fn, opts...)
}
