package model_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

type teamMember struct {
	ID           int
	Email        string `gorm:"size:40;uniqueIndex"`
	TeamID, Hits int
}

func (teamMember) AppLocks() []applock.Template {
	return []applock.Template{{Name: "member:{ID}"}, {Name: "team:{TeamID}"}}
}

// GORM's upsert on SQL Server matches on the primary key only.
var uniqueKeyUpserters = []testdb.Engine{testdb.SQLite, testdb.Postgres, testdb.MySQL}

func upsertByEmail(db *gorm.DB, member *teamMember) *gorm.DB {
	return db.Clauses(clause.OnConflict{
		Columns:   []clause.Column{{Name: "email"}},
		DoUpdates: append(clause.AssignmentColumns([]string{"team_id"}), clause.Assignments(values{"hits": gorm.Expr("team_members.hits + 1")})...),
	}).Create(member)
}

func TestUpsertOnAUniqueKeyLocksTheRowThatItMeets(t *testing.T) {
	world.Each(t, func(w *world.World) {
		tableOfRows(w, []teamMember{{Email: "ann", TeamID: 1}, {Email: "bob", TeamID: 5}})
		db, events := recordedPool(w)
		ann := teamMember{Email: "ann", TeamID: 2}
		require.NoError(w, upsertByEmail(db, &ann).Error)
		assert.Equal(w, 1, ann.ID)
		assert.Equal(w, 1, countWhere(w, &teamMember{}, "id = 1 AND team_id = 2 AND hits = 1"))
		assert.ElementsMatch(w, []string{"member:1", "team:1", "team:2"}, events.Granted())

		events.Reset()
		wroteRows(w, 1, upsertByEmail(db, &teamMember{Email: "cy", TeamID: 3}))
		assert.Equal(w, []string{"team:3"}, events.Granted())

		w.Hold(w.Rival, "team:5")
		assert.ErrorIs(w, upsertByEmail(w.Pool(world.NoWait), &teamMember{Email: "bob", TeamID: 2}).Error, applock.ErrTimeout)
	}, uniqueKeyUpserters...)
}

func TestConcurrentUpsertsOnOneUniqueKeyAllSucceed(t *testing.T) {
	const workers, rounds = 6, 8
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&teamMember{}))
		for round := range rounds {
			world.InParallel(workers, func(worker int) {
				// In even rounds they share a name. In odd ones they meet only at the row.
				member := teamMember{Email: fmt.Sprint("user", round), TeamID: 1 + worker*(round%2), Hits: 1}
				assert.NoError(w, upsertByEmail([]*gorm.DB{w.DB, w.Rival}[worker%2], &member).Error)
			})
			require.Equal(w, round+1, countWhere(w, &teamMember{}, "hits = ?", workers))
		}
	}, uniqueKeyUpserters...)
}

func TestUpsertReturnsTheServersOwnError(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		upsert := func(db *gorm.DB) error {
			divide := clause.Assignments(values{"amount": gorm.Expr("lines.amount / excluded.amount")})
			return db.Clauses(clause.OnConflict{Columns: byID, DoUpdates: divide}).Create(&world.Line{ID: 1, InvoiceID: world.Ptr(1), Amount: 0}).Error
		}
		want := upsert(w.Open(w))
		require.ErrorContains(w, want, "division by zero")
		assert.EqualError(w, upsert(w.DB), want.Error())
		assert.EqualError(w, w.DB.Transaction(upsert), want.Error())
	}, testdb.Postgres)
}

func TestUpsertMayCopyAColumnInSQL(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		copied := gorm.Expr("EXCLUDED.box_id")
		if w.Engine == testdb.MySQL {
			copied = gorm.Expr("VALUES(box_id)")
		}
		writesItemsAsPlainGORM(w, []string{"box:1", "box:2"}, func(db *gorm.DB) *gorm.DB {
			return db.Clauses(clause.OnConflict{Columns: byID, DoUpdates: clause.Assignments(values{"box_id": copied})}).Create(&item{ID: 1, BoxID: 2, Code: "a"})
		})
	}, uniqueKeyUpserters...)
}

// MySQL keeps the row lock of an upsert that must be repeated, so there the manual has them lock the key first.
func TestConcurrentUpsertsInTransactionsAllSucceed(t *testing.T) {
	const workers, rounds = 6, 4
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&teamMember{}))
		for round := range rounds {
			world.InParallel(workers, func(worker int) {
				member := teamMember{Email: fmt.Sprint("user", round), TeamID: 1 + worker, Hits: 1}
				assert.NoError(w, []*gorm.DB{w.DB, w.Rival}[worker%2].Transaction(func(tx *gorm.DB) error {
					if w.Engine == testdb.MySQL {
						assert.NoError(w, applock.Acquire(tx, []string{applock.Name("email", member.Email)}))
					}
					return upsertByEmail(tx, &member).Error
				}))
			})
			require.Equal(w, round+1, countWhere(w, &teamMember{}, "hits = ?", workers))
		}
	}, uniqueKeyUpserters...)
}
