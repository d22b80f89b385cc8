package txn

import (
	"cmp"
	"context"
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
	if a.Engine.Leases() != nil {
		return compareTables(probe, sources)
	}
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

// errSplitTables is no verdict, as a node may only be lagging.
var errSplitTables = fmt.Errorf("%w: dbresolver sends this statement to any of several sources, and one does not show what was written to the lock table on another; "+
	"give it one source, or nodes of one cluster", lock.ErrUnsupported)

// compareTables takes a lease on a's pool, and waits for each source to list it. A transaction would
// show nothing, as another node refuses the same name only at commit.
func compareTables(a *acquire.Attempt, sources []*sql.DB) error {
	ctx, cancel := context.WithTimeout(a.Ctx, lock.CleanupTimeout)
	defer cancel()
	err := a.Borrow(ctx, func(c engine.Conn) error { // the lease expires by itself
		_, answer, err := a.Engine.Leases().Take(ctx, c, engine.Request{Locks: a.Locks, Wait: lock.CleanupTimeout, Heartbeat: lock.CleanupTimeout})
		if err == nil && !answer.Granted() {
			return a.Refusal(acquire.StageServer, answer)
		}
		return err
	})
	for err == nil && len(sources) > 0 {
		var listed []engine.SessionInfo
		listed, err = a.Engine.Inspect(a.Ctx, a.On(sources[0]), a.Locks[0].Key)
		if len(listed) > 0 {
			sources, err = sources[1:], nil
		} else if err == nil && !acquire.Sleep(ctx, acquire.PollInterval) {
			err = cmp.Or(lock.Canceled(a.Ctx), errSplitTables)
		}
	}
	return err
}
