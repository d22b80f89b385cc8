package txn

import (
	"database/sql"
	"errors"
	"fmt"
	"slices"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

var errSplitSources = fmt.Errorf("%w: dbresolver sends this statement to any of several sources, and a lock on one does not exclude a lock on another; "+
	"give it one source, or use LockTable if they are nodes of one cluster", lock.ErrUnsupported)

// checkSources refuses a pool that is one of several sources which do not share their locks. It asks
// them once.
func checkSources(pools *acquire.Pools, a *acquire.Attempt, db *gorm.DB) error {
	if verdict := a.SourcesVerdict.Load(); verdict != nil {
		return *verdict
	} else if !gormx.HasResolver(db) || db.DryRun || a.DB == nil || a.Joined != nil && !a.HasSpareConnection() {
		return nil
	}
	sources := gormx.SourcesOf(db)
	var err error
	if len(sources) > 1 && slices.Contains(sources, a.DB) {
		err = compareSources(pools, a, db, sources)
	}
	if err == nil || errors.Is(err, errSplitSources) {
		a.SourcesVerdict.Store(&err)
	}
	return err
}

// compareSources holds a name on a's pool, and sees each of the others refused it.
func compareSources(pools *acquire.Pools, a *acquire.Attempt, db *gorm.DB, sources []*sql.DB) error {
	own := a.Route
	own.Source, own.Joined = a.DB, nil
	probe := Probe(a.Along(own))
	holder, err := begin(probe.Within(a.Budget))
	if err != nil {
		return err
	}
	defer holder.Rollback()
	for _, source := range sources {
		if source == a.DB {
			continue
		}
		route, err := pools.Route(gormx.OnPool(db, source))
		if err == nil {
			err = checkRefused(probe.Along(route))
		}
		if errors.Is(err, errNoExclusion) {
			return errSplitSources
		} else if err != nil && !errors.Is(err, engine.ErrReadOnly) { // which grants no lock
			return err
		}
	}
	return nil
}
