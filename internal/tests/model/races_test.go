package model_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// afterCheck has db's first update or delete call meanwhile between its check and its SQL.
func afterCheck(w *world.World, db *gorm.DB, meanwhile func()) {
	once := sync.OnceFunc(meanwhile)
	callback := func(*gorm.DB) { once() }
	require.NoError(w, errors.Join(db.Callback().Update().Before("gorm:update").Register("test:meanwhile", callback),
		db.Callback().Delete().Before("gorm:delete").Register("test:meanwhile", callback)))
}

// keylessItem cannot be written by its key.
type keylessItem struct{ BoxID, Amount int }

func (keylessItem) TableName() string            { return "items" }
func (keylessItem) AppLocks() []applock.Template { return item{}.AppLocks() }

func withBoxes(w *world.World, db *gorm.DB) *gorm.DB {
	if w.Engine == testdb.MySQL {
		return db.Table("items " + joinBoxes)
	}
	return db.Clauses(clause.From{Tables: []clause.Table{{Name: "boxes"}}}).Where("boxes.id = items.box_id")
}

// The subquery gives item 1 at the check, and then items 2 and 3. Only 2 has a name that is held, so a
// write of that one alone has the expected count.
func TestSubqueryThatChangesIsNeverHalfFollowed(t *testing.T) {
	const wanted = "items.id IN (SELECT id FROM wanted WHERE turn = (SELECT MAX(turn) FROM wanted))"
	writes := map[string]func(*world.World, *gorm.DB) *gorm.DB{
		"joined": func(w *world.World, db *gorm.DB) *gorm.DB {
			w.SkipOn("GORM's driver builds no FROM in an update", testdb.SQLServer)
			return withBoxes(w, db.Model(&item{})).Where(wanted).Where("amount > ?", 0).Update("amount", 0)
		},
		"no key": func(_ *world.World, db *gorm.DB) *gorm.DB { return db.Where(wanted).Delete(&keylessItem{}) },
		"too many keys": func(w *world.World, db *gorm.DB) *gorm.DB {
			for n := 4; n <= engine.MaxValues; n *= 2 {
				require.NoError(w, w.Rival.Exec(fmt.Sprintf("INSERT INTO items (id, box_id, amount, code) SELECT id + %d, 1, 1, CONCAT('x', id + %[1]d) FROM items", n)).Error)
			}
			return db.Model(&item{}).Where("items.id > ? OR "+wanted, 4).Update("amount", 0)
		},
	}
	world.Each(t, func(w *world.World) {
		createItems(w)
		require.NoError(w, w.Rival.Exec("CREATE TABLE wanted (turn int, id int)").Error)
		for name, write := range writes {
			for _, inTransaction := range []bool{false, true} {
				if name == "too many keys" && inTransaction {
					continue
				}
				w.Sub(fmt.Sprint(name, ", in a transaction: ", inTransaction), func(w *world.World) {
					seedItems(w)
					require.NoError(w, errors.Join(w.Rival.Exec("DELETE FROM wanted").Error, w.Rival.Exec("INSERT INTO wanted VALUES (1, 1)").Error))
					db, events := recordedPool(w)
					if w.Engine == testdb.MySQL { // at repeatable read the check keeps the insert out
						world.SQLDB(w, db).SetMaxOpenConns(1)
						require.NoError(w, db.Exec("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED").Error)
					}
					afterCheck(w, db, func() { wroteRows(w, 2, failOnStall(w, w.Rival).Exec("INSERT INTO wanted VALUES (2, 2), (2, 3)")) })
					if !inTransaction {
						require.NoError(w, write(w, db).Error)
					} else if err := db.Transaction(func(tx *gorm.DB) error { return write(w, tx).Error }, &sql.TxOptions{}); w.Engine == testdb.SQLServer {
						assert.ErrorIs(w, err, applock.ErrStaleSnapshot) // the fence ends the transaction
						assert.Equal(w, 4, countWhere(w, &item{}, "amount > 0"))
						return
					} else {
						require.NoError(w, err)
					}
					var untouched []int
					require.NoError(w, w.Rival.Model(&item{}).Where("amount > 0").Order("id").Pluck("id", &untouched).Error)
					assert.Equal(w, []int{1, 4}, untouched)
					assert.Equal(w, []string{"box:1", "box:2"}, events.Granted())
				})
			}
		}
	}, world.Servers...)
}

// Item 2 starts to match after the check, so no row lock keeps a writer without names from moving it.
func TestNewMatchThatMovesDuringTheWriteIsWritten(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		require.NoError(w, errors.Join(w.Rival.Exec("CREATE TABLE wanted (id int)").Error, w.Rival.Exec("INSERT INTO wanted VALUES (1)").Error))
		db, events := recordedPool(w)
		afterCheck(w, db, func() {
			wroteRows(w, 1, w.Rival.Exec("UPDATE wanted SET id = 2"))
			mover := w.Begin(w.Rival)
			wroteRows(w, 1, mover.Exec("UPDATE items SET box_id = 3 WHERE id = 2"))
			time.AfterFunc(200*time.Millisecond, func() { mover.Commit() }) // as a rule, the write is waiting by then
		})
		wanted := clause.From{Tables: []clause.Table{{Name: "wanted"}}}
		wroteRows(w, 1, db.Model(&item{}).Clauses(wanted).Where("wanted.id = items.id").Update("amount", 0))
		assert.Equal(w, []string{"box:1", "box:3"}, events.Granted())
	}, testdb.Postgres)
}

// The fence of a claim evaluates the subquery a second time, and must not see the claim's own work.
func TestClaimThroughAJoinGetsItsJobs(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		writesItemsAsPlainGORM(w, []string{"box:1"}, func(db *gorm.DB) *gorm.DB {
			const next = "(SELECT id FROM items WHERE amount > 0 ORDER BY id LIMIT 2 FOR UPDATE SKIP LOCKED) claimed"
			if w.Engine == testdb.MySQL {
				db = db.Table("items, " + next)
			} else {
				db = db.Clauses(clause.From{Tables: []clause.Table{{Name: next, Raw: true}}})
			}
			return db.Model(&item{}).Where("claimed.id = items.id").Update("amount", 0)
		})
	}, rowLockers...)
}

type observerFunc func(applock.Event)

func (f observerFunc) Observe(_ context.Context, e applock.Event) { f(e) }

// Each grant brings a row with a new name. Just before a name is taken, its row leaves and another comes.
func TestRowThatLeavesAmongManyNewOnesIsWritten(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		for moveAt := 2; moveAt <= 6; moveAt++ {
			seedItems(w)
			requests := 0
			db := w.Pool(applock.Observe(observerFunc(func(e applock.Event) {
				if e.Kind == applock.EventWait {
					requests++
				}
				newest := 10 + requests - 1
				switch {
				case e.Kind == applock.EventResult && requests < moveAt:
					wroteRows(w, 1, w.Rival.Create(&item{ID: newest + 1, BoxID: newest + 1, Amount: 1, Code: fmt.Sprint(newest + 1)}))
				case e.Kind == applock.EventWait && requests == moveAt:
					// If the check has locked the row, it stays.
					w.Rival.Exec("UPDATE items SET box_id = 99 WHERE id = (SELECT id FROM items WHERE id = ? FOR UPDATE NOWAIT)", newest)
					wroteRows(w, 1, w.Rival.Create(&item{ID: 50, BoxID: newest, Amount: 1, Code: "late"}))
				}
			})))
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return tx.Model(&item{}).Where("amount > 0").Update("amount", 0).Error }))
			assert.Zero(w, countWhere(w, &item{}, "amount > 0 AND id < 50"), "moved at request %d", moveAt)
		}
	}, testdb.Postgres)
}

// The count is 0, and a new row matches afterwards, as if the write had missed all.
func TestWriteThatATriggerHidesIsNotRepeatedInPlace(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		require.NoError(w, w.Rival.Exec(`CREATE FUNCTION count_instead() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN UPDATE items SET amount = amount + 1 WHERE id = OLD.id; RETURN NULL; END'`).Error)
		require.NoError(w, w.Rival.Exec("CREATE TRIGGER keep BEFORE DELETE ON items FOR EACH ROW EXECUTE FUNCTION count_instead()").Error)
		db := w.Pool()
		afterCheck(w, db, func() { wroteRows(w, 1, w.Rival.Create(&item{ID: 9, BoxID: 9, Amount: 50})) })
		err := db.Transaction(func(tx *gorm.DB) error { return tx.Where("amount >= 40").Delete(&item{}).Error })
		assert.ErrorIs(w, err, applock.ErrStaleSnapshot)
		assert.Equal(w, 1, countWhere(w, &item{}, "id = 1 AND amount = 40"))
	}, testdb.Postgres)
}

// A check that locked the gaps of its condition would keep the insert waiting, and could deadlock with it.
func TestInsertPassesADeleteThatHasCheckedItsRows(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		require.NoError(w, w.Rival.Exec("DELETE FROM ?", clause.Table{Name: "lines"}).Error)
		require.NoError(w, w.Unlocked().Create(linesOfInvoices(800, 4)).Error)
		require.NoError(w, w.Unlocked().Model(&world.Line{ID: 1}).Update("amount", 7).Error)
		db := w.Pool()
		afterCheck(w, db, func() {
			wroteRows(w, 1, failOnStall(w, w.Rival).Create(&world.Line{ID: 900, InvoiceID: world.Ptr(9)}))
		})
		// With the lock table, only a delete that can be sent again is checked by a plain read.
		wroteRows(w, 1, db.Session(&gorm.Session{SkipHooks: w.Table}).Where("amount = 7").Delete(&world.Line{}))
	}, rowLockers...)
}

// A scope that returns a session has GORM run the callbacks on another *gorm.DB than the statement's own.
func TestJoinedWriteRunsOnceAfterAScopeThatReturnsASession(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		session := func(db *gorm.DB) *gorm.DB { return db.Session(&gorm.Session{}) }
		require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
			return withBoxes(w, tx.Model(&item{})).Scopes(session).Where("boxes.name = 'c'").Update("amount", gorm.Expr("amount + 1")).Error
		}))
		assert.Equal(w, 2, countWhere(w, &item{}, "amount IN (41, 31)"))
	}, rowLockers...)
}

// The check, the fence and the write each draw an item of their own.
func TestRandomPickThroughAJoinWritesItsRow(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		db := w.Pool()
		for _, order := range []string{"random()", "amount > 0, random()", "gen_random_uuid()"} {
			drawn := clause.Table{Name: "(SELECT id FROM items ORDER BY " + order + " LIMIT 1) drawn", Raw: true}
			for range 15 {
				wroteRows(w, 1, db.Model(&item{}).Clauses(clause.From{Tables: []clause.Table{drawn}}).Where("drawn.id = items.id").Update("amount", 1))
			}
		}
	}, testdb.Postgres)
}
