package write

import (
	"fmt"
	"sync/atomic"

	"gorm.io/gorm"
	"gorm.io/gorm/callbacks"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

// reloadKey is the setting of a query, and of its preloads, that must read what is current.
const reloadKey = "applock:reload"

type reload struct {
	// locking, if set, makes the queries read past the transaction's snapshot.
	locking *clause.Locking
	// cached is set if another plugin has answered a query, and that could not be undone.
	cached atomic.Bool
}

// reloading runs read on a handle whose queries reach the server.
func (l *rowLocks) reloading(tx *gorm.DB, read func(*gorm.DB) error) error {
	r := &reload{}
	if l.Traits.FirstReadFixesSnapshot && l.Joined != nil {
		r.locking = &clause.Locking{Strength: clause.LockingStrengthShare}
	}
	err := read(tx.Set(reloadKey, r).Session(&gorm.Session{}))
	if err == nil && r.cached.Load() {
		return fmt.Errorf("%w: another plugin has answered the reload from its cache; turn the cache off for this call", lock.ErrUnsupported)
	}
	return l.explain(err)
}

func reloadOf(db *gorm.DB) *reload {
	setting, _ := db.Get(reloadKey)
	r, _ := setting.(*reload)
	return r
}

func beforeReload(db *gorm.DB) {
	if r := reloadOf(db); r != nil && !db.DryRun {
		if r.locking != nil {
			db.Statement.AddClauseIfNotExists(*r.locking)
		}
		if state := txstate.Of(db.Statement.ConnPool); state != nil {
			state.Track(db.Statement)
		}
	}
}

// AfterRead sends a reload that a plugin has answered from its cache.
func AfterRead(db *gorm.DB) {
	tracked, ok := db.Statement.ConnPool.(*txstate.Tx)
	if !ok || reloadOf(db) == nil || db.DryRun {
		return
	}
	defer tracked.Remove(db.Statement)
	if tracked.Queried.Load() {
		return
	}
	if db.Error != nil { // some mark a hit with an error, which they clear later
		reloadOf(db).cached.Store(true)
	}
	callbacks.Query(db)
}
