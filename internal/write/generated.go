package write

import (
	"context"
	"slices"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// noteGenerated lets the rest of the transaction do without the names of a create's new keys. Nobody
// else can know those before the commit. plan is nil if the create was not locked.
func (l *Locker) noteGenerated(db *gorm.DB, d model.Declaration, keys model.NewKeys, plan *model.Plan) {
	names := l.Models.GeneratedNames(keys, d)
	a, err := l.attemptFor(db, nil)
	if err != nil || a.Joined == nil || len(names) == 0 {
		return
	}
	t, err := txn.Join(a)
	if err != nil { // the next lock reports it
		return
	}
	// A create that meets a stored row returns that row's key as if it were new.
	_, onConflict := db.Statement.Clauses["ON CONFLICT"]
	onlyInserted := true
	switch e := a.Engine.Upserts(); {
	case !onConflict || e.IsMerge() || (plan != nil && plan.FencedByKey(keys)):
	case !e.MeetsAnyUniqueKey():
		onlyInserted = !model.IsUpsert(db.Statement) || keys.AreTheTarget()
	default:
		onlyInserted = d.Model != nil && hasNoOtherUniqueKey(a, d.Model, db.Statement)
	}
	if onlyInserted {
		t.Generated.Add(names)
	}
}

// hasNoOtherUniqueKey asks on a spare connection, as a read of the catalog could start the transaction's snapshot.
func hasNoOtherUniqueKey(a *acquire.Attempt, m *model.Model, stmt *gorm.Statement) bool {
	learn := func(ctx context.Context, c engine.Conn) error { return m.LearnUniqueKeys(ctx, a.Engine, c, stmt) }
	return !m.HasOtherUniqueKey() && onSpareConnection(a, learn) && !m.HasOtherUniqueKey()
}

func withoutGenerated(t *txn.Transaction, names []lock.Lock) []lock.Lock {
	if t == nil {
		return names
	}
	return slices.DeleteFunc(slices.Clone(names), t.Generated.Has)
}
