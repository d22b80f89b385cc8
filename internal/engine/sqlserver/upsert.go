package sqlserver

import (
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

func (e Engine) Upserts() engine.UpsertFencer { return e }

func (Engine) Fence(held clause.Expression) clause.Expr {
	return gorm.Expr("CAST(CASE WHEN ? THEN '1' ELSE '"+engine.FenceMark+"' END AS int) = 1", held)
}

// FenceUpsert wraps an assignment, as GORM's MERGE has no condition and a column can be set only
// once. It prefers one that copies a column, whose type is sure. The server may compute the value
// for a new row too, in which column is NULL.
func (e Engine) FenceUpsert(upsert clause.OnConflict, column clause.Column, held clause.Expression) clause.OnConflict {
	at := max(slices.IndexFunc(upsert.DoUpdates, func(a clause.Assignment) bool {
		_, copies := a.Value.(clause.Column)
		return copies
	}), 0)
	upsert.DoUpdates = slices.Clone(upsert.DoUpdates)
	upsert.DoUpdates[at].Value = gorm.Expr("CASE WHEN ? THEN ? END", e.Fence(gorm.Expr("? IS NULL OR ?", column, held)), upsert.DoUpdates[at].Value)
	return upsert
}

// UniqueKeys finds none, as a MERGE meets no row on them.
func (Engine) UniqueKeys(string) (string, []any) { return "", nil }

func (Engine) FenceAborts() bool { return true }

func (Engine) MeetsAnyUniqueKey() bool { return false }

func (Engine) IsMerge() bool { return true }
