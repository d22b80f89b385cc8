package txn

import (
	"cmp"
	"context"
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
	} else if !gormx.HasResolver(db) || db.DryRun || a.DB == nil {
		return nil
	}
	sources := gormx.SourcesOf(db)
	if len(sources) < 2 || !slices.Contains(sources, a.DB) {
		a.SourcesVerdict.Store(new(error))
		return nil
	}
	// Two comparisons at once would each keep a connection that the other needs.
	pools.Comparing.Lock()
	defer pools.Comparing.Unlock()
	if verdict := a.SourcesVerdict.Load(); verdict != nil {
		return *verdict
	}
	var routes []acquire.Route
	for _, source := range sources {
		route, err := pools.Route(gormx.OnPool(db, source))
		if err != nil {
			return err
		}
		routes = append(routes, route)
	}
	err := compareSources(a, routes)
	if errors.Is(err, errSourceReadOnly) { // which grants no lock, for now
		return nil
	} else if err == nil || errors.Is(err, errSplitSources) {
		for _, route := range routes {
			route.SourcesVerdict.Store(&err)
		}
	}
	return err
}

var errSourceReadOnly = errors.New("another source is read-only")

// compareSources holds a name on a's pool, and sees each of the others refused it.
func compareSources(a *acquire.Attempt, sources []acquire.Route) (verdict error) {
	probe := Probe(a)
	if a.Engine.Leases() != nil {
		own := a.Route
		own.Source, own.Joined = a.DB, nil
		return compareTables(probe.Along(own), sources)
	}
	// A caller's transaction may have the pool's only connection, so it holds the name itself.
	r := probe.Request
	r.Locks, r.AllowStale = []lock.Lock{{Key: lock.NewWitness(a.Principal)}}, true
	probe = probe.For(r)
	holder, err := Enter(probe.Within(a.Budget))
	if err != nil {
		return err
	} else if a.Joined == nil {
		defer holder.Rollback()
	}
	for _, source := range sources {
		if source.DB == a.DB {
			continue
		}
		switch err := checkRefused(probe.Along(source)); {
		case errors.Is(err, errNoExclusion):
			return errSplitSources
		case errors.Is(err, engine.ErrReadOnly):
			verdict = errSourceReadOnly
		case err != nil:
			return err
		}
	}
	return verdict
}

// errSplitTables is no verdict, as a node may only be lagging.
var errSplitTables = fmt.Errorf("%w: dbresolver sends this statement to any of several sources, and one does not show what was written to the lock table on another; "+
	"give it one source, or nodes of one cluster", lock.ErrUnsupported)

// compareTables takes a lease on a's pool, and waits for each source to list it. A transaction would
// show nothing, as another node refuses the same name only at commit.
func compareTables(a *acquire.Attempt, sources []acquire.Route) error {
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
		listed, err = a.Engine.Inspect(a.Ctx, a.On(sources[0].DB), a.Locks[0].Key)
		if len(listed) > 0 {
			sources, err = sources[1:], nil
		} else if err == nil && !acquire.Sleep(ctx, acquire.PollInterval) {
			err = cmp.Or(lock.Canceled(a.Ctx), errSplitTables)
		}
	}
	return err
}
