package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/lock"
)

// WithFreeLocks lets workers pull different items from one list. It takes up to limit of the
// resources that are free now, in the order given, and runs fn as [WithAppLock] does, with the
// names that it took. If none is free, or there are none, it returns (false, nil).
//
// It never waits for a name; [Timeout] bounds only getting a connection. A name that db's own
// transaction holds counts as free. Another worker may have finished an item since the list was
// made, so fn must check that each still needs doing.
//
// SQLite has one lock, so there one worker runs at a time and the others find nothing free.
//
// The list has at most [MaxLocks] names; pass a longer one in pages.
func WithFreeLocks(db *gorm.DB, resources []string, limit int, fn func(tx *gorm.DB, taken []string) error, opts ...Option) (ran bool, err error) {
	c, err := newCall(db, resources, opts, callKind{free: true})
	switch {
	case err != nil:
		return false, err
	case fn == nil:
		return false, errNilFunc
	case limit < 1:
		return false, fmt.Errorf("%w: the limit %d is below 1", ErrInvalid, limit)
	case c.hasAlso || c.Semaphore.Slots > 0:
		return false, fmt.Errorf("%w: WithFreeLocks takes neither Also nor Slots", ErrInvalid)
	case len(resources) == 0:
		return false, nil
	}
	return tryRun(c.Choosing(resources, limit), c.db, func(tx *gorm.DB, taken []lock.Lock) error {
		names := make([]string, len(taken))
		for i, l := range taken {
			names[i] = l.Name
		}
		return fn(tx, names)
	})
}

// WithFreeLocks runs fn with up to limit of the resources that are free now. See [WithFreeLocks].
func (db *DB) WithFreeLocks(resources []string, limit int, fn func(tx *gorm.DB, taken []string) error, opts ...Option) (ran bool, err error) {
	return WithFreeLocks(db.gormDB, resources, limit, fn, opts...)
}
