package model_test

import (
	"database/sql"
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

// item locks its box, which has no locks of its own.
type item struct {
	ID     int `gorm:"primaryKey;autoIncrement:false"`
	BoxID  int
	Amount int
	Code   string `gorm:"size:20;uniqueIndex"`
	Box    *box   `gorm:"constraint:-"`
}

func (item) AppLocks() []applock.Template { return []applock.Template{{Name: "box:{BoxID}"}} }

type box struct {
	ID   int `gorm:"primaryKey;autoIncrement:false"`
	Name string
}

const joinBoxes = "JOIN boxes ON boxes.id = items.box_id"

var withLimitClause = []testdb.Engine{testdb.SQLite, testdb.Postgres, testdb.MySQL}

func createItems(w *world.World) {
	tableOfRows(w, &[]box{{1, "c"}, {2, "b"}, {3, "a"}})
	require.NoError(w, w.Rival.Migrator().CreateTable(&item{}))
	seedItems(w)
}

func seedItems(w *world.World) {
	require.NoError(w, w.Rival.Exec("DELETE FROM items").Error)
	require.NoError(w, w.Rival.Exec("INSERT INTO items (id, box_id, amount, code) VALUES (1,1,40,'a'), (2,1,30,'b'), (3,2,20,'c'), (4,3,10,'d')").Error)
}

func idsOfItems(items []item) (ids []int) {
	for _, i := range items {
		ids = append(ids, i.ID)
	}
	return ids
}

// writesItemsAsPlainGORM compares a write with and without the plugin, outside and inside a transaction.
func writesItemsAsPlainGORM(w *world.World, names []string, write func(*gorm.DB) *gorm.DB) {
	run := func(db *gorm.DB, inTransaction bool) string {
		seedItems(w)
		var result *gorm.DB
		if inTransaction {
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
				result = write(tx)
				return result.Error
			}))
		} else {
			result = write(db)
		}
		require.NoError(w, result.Error)
		var all []item
		require.NoError(w, w.Rival.Order("id").Find(&all).Error)
		return fmt.Sprint(result.RowsAffected, all)
	}
	want := run(w.Open(w), false)
	db, events := recordedPool(w)
	for _, inTransaction := range []bool{false, true} {
		events.Reset()
		assert.Equal(w, want, run(db, inTransaction))
		assert.ElementsMatch(w, names, events.Granted())
	}
}

func TestModelsTableIsFoundUnderAnyAlias(t *testing.T) {
	const lastBox = "b.id = i.box_id AND b.name = 'a'"
	fromBoxes := clause.From{Tables: []clause.Table{{Name: "boxes", Alias: "b"}}}
	tables := map[testdb.Engine][]string{
		testdb.SQLite:   {"items AS i", "`items` AS i", "main.items AS i"},
		testdb.Postgres: {"items i", `"items" i`, "public.items i", "ONLY items AS I", `"public"."items" AS "i"`},
		testdb.MySQL: {"items i, boxes b", "boxes b JOIN items i ON b.id = i.box_id", "`boxes` b INNER JOIN `items` AS `i` ON (b.id = i.box_id)",
			"(SELECT id, name FROM boxes) b, items i USE INDEX (PRIMARY)"},
	}
	world.Each(t, func(w *world.World) {
		createItems(w)
		for _, table := range tables[w.Engine] {
			w.Sub(table, func(w *world.World) {
				writesItemsAsPlainGORM(w, []string{"box:3"}, func(db *gorm.DB) *gorm.DB {
					if w.Engine != testdb.MySQL {
						db = db.Clauses(fromBoxes)
					}
					return db.Model(&item{}).Table(table).Where(lastBox).Update("amount", 0)
				})
			})
		}
	}, withLimitClause...)
}

// MySQL lists the table that it deletes from again after USING, and PostgreSQL does not.
func TestDeleteMayUseOtherTables(t *testing.T) {
	const inLastBox = "boxes.id = items.box_id AND boxes.name = 'a'"
	conditions := map[testdb.Engine]map[string]string{
		testdb.Postgres: {"items USING boxes": inLastBox, "items USING (boxes JOIN boxes b USING (id, name)) boxes": inLastBox},
		testdb.MySQL: {"items USING items " + joinBoxes: inLastBox, "`items` USING boxes, items": inLastBox,
			"b USING items a JOIN items b ON b.id = a.id + 1": "a.id = 3"},
	}
	world.Each(t, func(w *world.World) {
		createItems(w)
		for tables, condition := range conditions[w.Engine] {
			w.Sub(tables, func(w *world.World) {
				writesItemsAsPlainGORM(w, []string{"box:3"}, func(db *gorm.DB) *gorm.DB { return db.Table(tables).Where(condition).Delete(&item{}) })
			})
		}
	}, rowLockers...)
}

func needsSubqueryOnTarget(w *world.World) {
	if !w.MariaDB {
		w.SkipOn("MySQL refuses a subquery on the table that is written", testdb.MySQL)
	}
}

// After the write, its condition matches the rows of the next box.
func TestWriteMayChangeItsOwnSubquery(t *testing.T) {
	const firstBox = "box_id = (SELECT MIN(box_id) FROM items WHERE amount > 0)"
	world.Each(t, func(w *world.World) {
		needsSubqueryOnTarget(w)
		createItems(w)
		writesItemsAsPlainGORM(w, []string{"box:1"}, func(db *gorm.DB) *gorm.DB {
			return db.Model(&item{}).Where(firstBox).Update("amount", 0)
		})
		if w.Engine == testdb.MySQL || w.Engine == testdb.SQLServer {
			return
		}
		w.Sub("RETURNING into one struct", func(w *world.World) {
			writesItemsAsPlainGORM(w, []string{"box:1"}, func(db *gorm.DB) *gorm.DB {
				return db.Model(&item{}).Clauses(clause.Returning{}).Where(firstBox).Update("amount", 0)
			})
		})
		w.Sub("each row is joined to several", func(w *world.World) {
			writesItemsAsPlainGORM(w, []string{"box:1"}, func(db *gorm.DB) *gorm.DB {
				return db.Model(&item{}).Clauses(clause.From{Tables: []clause.Table{{Name: "boxes"}}}).Where(firstBox).Update("amount", 0)
			})
		})
	})
}

func TestWriteWhoseCountATriggerHidesRunsOnce(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		require.NoError(w, w.Rival.Exec(`CREATE FUNCTION empty_instead() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN UPDATE items SET amount = 0 WHERE id = OLD.id; RETURN NULL; END'`).Error)
		require.NoError(w, w.Rival.Exec("CREATE TRIGGER keep BEFORE DELETE ON items FOR EACH ROW EXECUTE FUNCTION empty_instead()").Error)
		wroteRows(w, 0, w.DB.Where("id = (SELECT MAX(id) FROM items WHERE amount > 0)").Delete(&item{}))
		assert.Equal(w, 1, countWhere(w, &item{}, "amount = 0"))
	}, testdb.Postgres)
}

// tenantJob leaves its key to GORM's convention, but that of the table is (tenant, id).
type tenantJob struct {
	ID, Tenant, Done int
}

func (tenantJob) AppLocks() []applock.Template { return []applock.Template{{Name: "job:{ID}"}} }

func TestPickedKeyThatIsNotUniqueWritesNoOtherRow(t *testing.T) {
	world.Each(t, func(w *world.World) {
		needsSubqueryOnTarget(w)
		require.NoError(w, w.Rival.Exec("CREATE TABLE tenant_jobs (tenant int, id int, done int, PRIMARY KEY (tenant, id))").Error)
		require.NoError(w, w.Rival.Exec("INSERT INTO tenant_jobs VALUES (1, 1, 0), (2, 1, 0)").Error)
		first := w.DB.Model(&tenantJob{}).Select("id").Where("tenant = 1").Order("id").Limit(1)
		wroteRows(w, 1, w.DB.Model(&tenantJob{}).Where("tenant = 1 AND id = (?)", first).Update("done", 1))
		assert.Zero(w, countWhere(w, &tenantJob{}, "tenant = 2 AND done = 1"))
	})
}

func TestClaimInATransactionWaitsForNoOtherClaim(t *testing.T) {
	world.Each(t, func(w *world.World) {
		tableOfRows(w, []claimableJob{{ID: 1}, {ID: 2}})
		const next = "id = (SELECT id FROM claimable_jobs WHERE worker = 0 ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED)"
		for worker := range 2 {
			tx := w.Begin(w.Pool(world.NoWait), &sql.TxOptions{Isolation: sql.LevelReadCommitted})
			wroteRows(w, 1, tx.Model(&claimableJob{}).Where(next).Update("worker", 1+worker))
			assert.Equal(w, applock.Exclusive, w.Held(tx, applock.Name("job", 1+worker)))
		}
	}, rowLockers...)
}

type subscriber struct {
	ID     int
	Email  string `gorm:"size:40;uniqueIndex"`
	Visits int
}

func (subscriber) AppLocks() []applock.Template { return []applock.Template{{Name: "subscriber:{ID}"}} }

func TestKeyGeneratedInOneTableIsNotFreeInAnother(t *testing.T) {
	world.Each(t, func(w *world.World) {
		const archive = "old_subscribers"
		for _, table := range []string{"subscribers", archive} {
			require.NoError(w, w.Rival.Table(table).Migrator().CreateTable(&subscriber{}))
		}
		w.Hold(w.Rival, "subscriber:1")
		for created, deleted := range map[string]string{archive: "subscribers", "subscribers": archive} {
			tx := w.Begin(w.Pool(world.NoWait))
			s := subscriber{Email: "a"}
			require.NoError(w, tx.Table(created).Create(&s).Error)
			require.Equal(w, 1, s.ID)
			assert.ErrorIs(w, tx.Table(deleted).Delete(&subscriber{ID: 1}).Error, applock.ErrTimeout, deleted)
			require.NoError(w, tx.Rollback().Error)
		}
	}, world.Servers...)
}

func TestRowsThatAHookMakesMatchThroughRawAreWritten(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		ctx := world.WithHook(w.Context(), func(moment string, tx *gorm.DB) error {
			if moment != "before" {
				return nil
			}
			return tx.Raw("UPDATE lines SET amount = 10 WHERE id = 3 RETURNING id").Scan(new(int)).Error
		})
		wroteRows(w, 2, w.DB.WithContext(ctx).Model(&world.Line{}).Where("amount = 10").Update("amount", 1))
	}, testdb.SQLite, testdb.Postgres)
}

func TestUpsertOfAllColumnsCanBeRepeated(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.Rival.Migrator().CreateTable(&subscriber{}))
		// The value is built after the look-up, so the upsert meets a row that it had not found.
		inserted := false
		visits := builtValue(func() {
			if !inserted {
				inserted = true
				require.NoError(w, w.Rival.Exec("INSERT INTO subscribers (id, email) VALUES (50, 'a')").Error)
			}
		})
		db, events := recordedPool(w)
		upsert := clause.OnConflict{Columns: []clause.Column{{Name: "email"}}, UpdateAll: true}
		require.NoError(w, db.Model(&subscriber{}).Clauses(upsert).Create(map[string]any{"email": "a", "visits": visits}).Error)
		assert.Equal(w, 1, countWhere(w, &subscriber{}, "id = 50 AND visits = 1"))
		assert.Contains(w, events.Granted(), "subscriber:50")
	}, testdb.Postgres, testdb.MySQL)
}

// builtValue is the value 1, and is called as GORM builds the SQL.
type builtValue func()

func (v builtValue) Build(builder clause.Builder) {
	v()
	_ = builder.WriteByte('1')
}

func TestUpsertThatMeetsItsOwnRowHoldsItsNewName(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		w.Hold(w.Rival, "box:9")
		move := clause.OnConflict{Columns: []clause.Column{{Name: "code"}}, DoUpdates: clause.Assignments(map[string]any{"box_id": 9})}
		err := w.Pool(world.NoWait).Clauses(move).Create(&[]item{{ID: 50, BoxID: 1, Code: "x"}, {ID: 51, BoxID: 1, Code: "x"}}).Error
		assert.ErrorIs(w, err, applock.ErrTimeout)
		assert.Zero(w, countWhere(w, &item{}, "box_id = 9"))
	}, testdb.MySQL)
}
