package applock

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/txn"
)

// TryWithAppLock runs fn as [WithAppLock] does, but returns (false, nil) if somebody else holds
// resource. It does not wait, unless opts has a [Timeout], and [Retry] does not repeat a request
// that found the name busy.
//
// ran says whether fn was called. Every other failure is an error, also a timeout that comes from
// fn, a full pool or a server that does not answer.
func TryWithAppLock(db *gorm.DB, resource string, fn func(tx *gorm.DB) error, opts ...Option) (ran bool, err error) {
	c, err := newCall(db, []string{resource}, withoutWait(opts))
	if err != nil {
		return false, err
	} else if fn == nil {
		return false, errNilFunc
	}
	return c.try(txn.Enter, fn)
}

// withoutWait replaces the plugin's default timeout, but not the call's own.
func withoutWait(opts []Option) []Option { return append([]Option{Timeout(0)}, opts...) }

// try runs fn under the call's locks, unless they are busy.
func (c call) try(enter func(*acquire.Attempt) (*txn.Transaction, error), fn func(tx *gorm.DB) error) (ran bool, err error) {
	if c.db.DryRun {
		return true, fn(c.db)
	}
	defer c.limit()()
	c.Try = true
	err = txn.Run(c.Attempt, c.db, enter, func(tx *gorm.DB) error {
		ran = true
		return fn(tx)
	})
	if c.Busy && !ran {
		return false, nil
	}
	return ran, err
}

// TryWithAppLock runs fn under the lock on resource, or skips it if the name is busy. See [TryWithAppLock].
func (db *DB) TryWithAppLock(resource string, fn func(tx *gorm.DB) error, opts ...Option) (ran bool, err error) {
	return TryWithAppLock(db.gormDB, resource, fn, opts...)
}
