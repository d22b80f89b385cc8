package applock_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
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
	each(t, func(w *world) {
		w.tableOfRows([]teamMember{{Email: "ann", TeamID: 1}, {Email: "bob", TeamID: 5}})
		db, events := w.recordedPool()
		ann := teamMember{Email: "ann", TeamID: 2}
		require.NoError(w, upsertByEmail(db, &ann).Error)
		assert.Equal(w, 1, ann.ID)
		assert.Equal(w, 1, w.countWhere(&teamMember{}, "id = 1 AND team_id = 2 AND hits = 1"))
		assert.ElementsMatch(w, []string{"member:1", "team:1", "team:2"}, events.granted())

		events.reset()
		w.wroteRows(1, upsertByEmail(db, &teamMember{Email: "cy", TeamID: 3}))
		assert.Equal(w, []string{"team:3"}, events.granted())

		w.hold(w.rival, "team:5")
		assert.ErrorIs(w, upsertByEmail(w.pool(noWait), &teamMember{Email: "bob", TeamID: 2}).Error, applock.ErrTimeout)
	}, uniqueKeyUpserters...)
}

func TestConcurrentUpsertsOnOneUniqueKeyAllSucceed(t *testing.T) {
	const workers, rounds = 6, 8
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&teamMember{}))
		for round := range rounds {
			inParallel(workers, func(worker int) {
				// In even rounds they share a name. In odd ones they meet only at the row.
				member := teamMember{Email: fmt.Sprint("user", round), TeamID: 1 + worker*(round%2), Hits: 1}
				assert.NoError(w, upsertByEmail([]*gorm.DB{w.db, w.rival}[worker%2], &member).Error)
			})
			require.Equal(w, round+1, w.countWhere(&teamMember{}, "hits = ?", workers))
		}
	}, uniqueKeyUpserters...)
}

func TestUpsertReturnsTheServersOwnError(t *testing.T) {
	each(t, func(w *world) {
		w.createModels()
		upsert := func(db *gorm.DB) error {
			divide := clause.Assignments(values{"amount": gorm.Expr("lines.amount / excluded.amount")})
			return db.Clauses(clause.OnConflict{Columns: byID, DoUpdates: divide}).Create(&line{1, ptr(1), 0}).Error
		}
		want := upsert(w.Open(w))
		require.ErrorContains(w, want, "division by zero")
		assert.EqualError(w, upsert(w.db), want.Error())
		assert.EqualError(w, w.db.Transaction(upsert), want.Error())
	}, testdb.Postgres)
}

func TestUpsertMayCopyAColumnInSQL(t *testing.T) {
	each(t, func(w *world) {
		w.createItems()
		copied := gorm.Expr("EXCLUDED.box_id")
		if w.Engine == testdb.MySQL {
			copied = gorm.Expr("VALUES(box_id)")
		}
		w.writesItemsAsPlainGORM([]string{"box:1", "box:2"}, func(db *gorm.DB) *gorm.DB {
			return db.Clauses(clause.OnConflict{Columns: byID, DoUpdates: clause.Assignments(values{"box_id": copied})}).Create(&item{ID: 1, BoxID: 2, Code: "a"})
		})
	}, uniqueKeyUpserters...)
}

// MySQL keeps the row lock of an upsert that must be repeated, so there the manual has them lock the key first.
func TestConcurrentUpsertsInTransactionsAllSucceed(t *testing.T) {
	const workers, rounds = 6, 4
	each(t, func(w *world) {
		require.NoError(w, w.db.Migrator().CreateTable(&teamMember{}))
		for round := range rounds {
			inParallel(workers, func(worker int) {
				member := teamMember{Email: fmt.Sprint("user", round), TeamID: 1 + worker, Hits: 1}
				assert.NoError(w, []*gorm.DB{w.db, w.rival}[worker%2].Transaction(func(tx *gorm.DB) error {
					if w.Engine == testdb.MySQL {
						assert.NoError(w, applock.Acquire(tx, []string{applock.Name("email", member.Email)}))
					}
					return upsertByEmail(tx, &member).Error
				}))
			})
			require.Equal(w, round+1, w.countWhere(&teamMember{}, "hits = ?", workers))
		}
	}, uniqueKeyUpserters...)
}
